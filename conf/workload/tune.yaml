# @package _global_
defaults:
  - agreement
  - _self_

workload:
  _target_: runner.workloads.tune.Tune
  name: tune
  min_agreement: auto  # 0.99, or null where max_score_drop is set
  max_latency_ms: null
  max_memory: null
  budget_s: 600
  hold: []

# The held-out validation runs at most this many rounds.
timing:
  processes: 4
