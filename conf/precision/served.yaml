# Whatever a server runs. A job on a server has it unless told otherwise.
defaults: [fp32, _self_]
name: served
format: served
