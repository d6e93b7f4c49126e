# Are the cores better spent on one worker with many threads, or on many workers with few?
# The workers share the cores evenly. On a larger machine, add workload.workers=1,2,4,8,16.
defaults:
  - override /model: distilbert_sst2
  - override /workload: encoder
  - override /hardware: cpu

hydra:
  sweeper:
    params:
      optimization: eager,onnx
      workload.workers: 1,2
