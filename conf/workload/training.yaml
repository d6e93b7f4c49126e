# @package _global_
workload:
  _target_: runner.workloads.training.Training
  name: training
  batch_size: 4
  input_tokens: 128
  learning_rate: 1.0e-4
  save_to: null
  lora_rank: null
  gradient_checkpointing: false

# A run is one step. The first step allocates the optimizer's state.
timing:
  warmup: 2
  runs: 10
