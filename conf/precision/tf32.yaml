defaults: [fp32, _self_]
name: tf32
format: tf32
