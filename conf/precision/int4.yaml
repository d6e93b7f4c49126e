defaults: [fp32, _self_]
name: int4
format: int4
