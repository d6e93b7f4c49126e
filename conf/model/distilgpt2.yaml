defaults: [auto, _self_]
name: distilbert/distilgpt2
