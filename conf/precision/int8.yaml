defaults: [fp32, _self_]
name: int8
format: int8
