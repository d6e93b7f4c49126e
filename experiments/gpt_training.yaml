# What does a token of training cost, by model size, context and batch, and what still fits?
defaults:
  - override /workload: training

model:
  random_weights: true

hydra:
  sweeper:
    params:
      model: gpt_nano,gpt_micro,gpt_mini,gpt2
      workload.input_tokens: 128,512,2048
      workload.batch_size: 1,4,16
