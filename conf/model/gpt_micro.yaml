# GPT-2 made smaller.
defaults: [gpt2, _self_]
random_weights: true
config:
  n_layer: 4
  n_head: 4
  n_embd: 128
