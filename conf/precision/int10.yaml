defaults: [fp32, _self_]
name: int10
format: int10
