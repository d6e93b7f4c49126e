# What does one call of a model cost, by batch and length?
defaults:
  - override /workload: forward

timing:
  max_seconds: 5

hydra:
  sweeper:
    params:
      workload.input_tokens: 32,256
      workload.batch_size: 1,2,8
