# Does int8 keep the labels that an NLI model picks?
defaults:
  - override /model: bart_mnli
  - override /task: zero-shot-classification
  - override /workload: agreement
  - override /optimization: onnx
  - override /precision: int8

task:
  labels: [positive, negative]

data:
  label_column: label
  limit: 64

workload:
  timed_items: 8
