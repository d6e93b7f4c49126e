# How fast is the setting that won a tune?
# To measure it again: python -m runner +experiment=<the path of this file>
# To use it: predict = runner.load("<the path of this file>")
defaults:
- override /precision: fp32
- override /optimization: optimum
- override /hardware: cpu
- override /workload: generation
model:
  name: google/flan-t5-small
  revision: 0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab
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
  _target_: runner.backends.ort.optimum.Optimum
  python: .venv-optimum/bin/python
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
  new_tokens: 6
  input_tokens: null
  fixed_length: false
  num_beams: 1
  do_sample: false
  top_k: null
  top_p: null
  temperature: null
  resident: []
data:
  path: null
  column: null
  label_column: null
  header: null
  limit: 12
  min_chars: null
seed: 42
