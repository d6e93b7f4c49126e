defaults: [fp32, _self_]
name: nf4
format: nf4
