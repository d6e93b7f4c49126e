defaults: [auto, _self_]
name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
