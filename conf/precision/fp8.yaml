defaults: [fp32, _self_]
name: fp8
format: fp8
