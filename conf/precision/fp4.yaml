defaults: [fp32, _self_]
name: fp4
format: fp4
