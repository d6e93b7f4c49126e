# @package _global_
defaults:
  - tune
  - _self_

workload:
  _target_: runner.workloads.which_model.WhichModel
  name: which_model
  min_score: null
  budget_s: 1200
