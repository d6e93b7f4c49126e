defaults: [fp32, _self_]
name: fp16
format: fp16
