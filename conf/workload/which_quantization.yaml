# @package _global_
defaults:
  - agreement
  - _self_

workload:
  _target_: runner.workloads.which_quantization.WhichQuantization
  name: which_quantization
