# What does a generated token cost, by model size?
model:
  random_weights: true

workload:
  new_tokens: 200

data:
  limit: 1

timing:
  runs: 10

hydra:
  sweeper:
    params:
      model: gpt_nano,gpt_micro,gpt_mini,gpt2
