# GPT-2 made smaller.
defaults: [gpt2, _self_]
random_weights: true
config:
  n_layer: 3
  n_head: 3
  n_embd: 48
