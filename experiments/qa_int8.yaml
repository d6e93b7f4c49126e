# Does int8 keep the spans of a question-answering model, and its F1?
defaults:
  - override /model: distilbert_squad
  - override /workload: agreement
  - override /optimization: onnx
  - override /precision: int8
