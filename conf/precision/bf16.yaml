defaults: [fp32, _self_]
name: bf16
format: bf16
