defaults: [auto, _self_]
name: intfloat/e5-small-v2
