# How fast is the setting that won a tune?
# To measure it again: python -m runner +experiment=<the path of this file>
# To use it: predict = runner.load("<the path of this file>")
defaults:
- override /precision: int8
- override /optimization: onnx
- override /hardware: cpu
- override /workload: encoder
model:
  name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  revision: 714eb0fa89d2f80546fda750413ed43d93601a13
  subfolder: null
  file: null
  tokenizer: null
  random_weights: false
  config: null
  trust_remote_code: false
precision:
  format: int8
  compute_dtype: null
  double_quant: null
  autocast: null
  recipe: smooth
optimization:
  _target_: runner.backends.ort.runtime.Onnx
  python: null
  attention: auto
hardware:
  threads: null
  device_index: null
  device_map: null
  memory_limit: null
  trim_heap: null
  python: null
workload:
  batch_size: 2
  token_budget: 512
  sort_by_length: true
  max_length: null
  pooling: null
  workers: 1
data:
  path: null
  column: null
  label_column: null
  header: null
  limit: 12
  min_chars: null
seed: 42
