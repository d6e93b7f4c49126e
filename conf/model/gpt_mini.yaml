# GPT-2 made smaller.
defaults: [gpt2, _self_]
random_weights: true
config:
  n_layer: 6
  n_head: 6
  n_embd: 192
