defaults: [auto, _self_]
name: facebook/bart-large-mnli
