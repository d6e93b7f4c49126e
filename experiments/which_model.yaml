# Which model is the cheapest that scores well enough, and answers in time?
# For your own: model.name=org/small,org/large data.path=your.jsonl task.scorer=exact
#   workload.min_score=0.9 workload.max_latency_ms=500 hardware.price_per_hour=0.4
defaults:
  - override /workload: which_model

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: flan_t5_small,smollm2_135m
