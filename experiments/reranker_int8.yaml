# Does int8 keep a reranker's top passages?
defaults:
  - override /model: ms_marco_minilm
  - override /task: text-ranking
  - override /workload: agreement
  - override /optimization: onnx
  - override /precision: int8

data:
  label_column: label
