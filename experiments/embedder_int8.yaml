# Does int8 keep an embedder's nearest neighbours?
defaults:
  - override /model: e5_small
  - override /workload: agreement
  - override /optimization: onnx
  - override /precision: int8

task:
  prefix: "query: "
