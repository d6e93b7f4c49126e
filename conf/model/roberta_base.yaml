defaults: [auto, _self_]
name: FacebookAI/roberta-base
