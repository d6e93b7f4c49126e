defaults: [auto, _self_]
name: distilbert/distilbert-base-cased-distilled-squad
