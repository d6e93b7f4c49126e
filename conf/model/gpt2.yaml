defaults: [auto, _self_]
name: openai-community/gpt2
