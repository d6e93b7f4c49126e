# How fast is the setting that won a tune?
# To measure it again: python -m runner +experiment=<the path of this file>
# To use it: predict = runner.load("<the path of this file>")
defaults:
- override /precision: fp32
- override /optimization: compile
- override /hardware: cpu
- override /workload: encoder
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
  subfolder: null
  file: null
  tokenizer: null
  random_weights: false
  config: null
  trust_remote_code: false
precision:
  format: fp32
  compute_dtype: null
  double_quant: null
  autocast: null
  recipe: null
optimization:
  _target_: runner.backends.compiled.Compiled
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
