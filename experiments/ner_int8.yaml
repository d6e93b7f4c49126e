# Does int8 keep the entities of a NER model?
defaults:
  - override /model: bert_ner
  - override /workload: agreement
  - override /optimization: onnx
  - override /precision: int8
