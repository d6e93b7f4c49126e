# docs/config.md describes every key.
defaults:
  - _self_
  - model: auto
  - task: auto
  - precision: fp32
  - optimization: eager
  - hardware: auto
  - workload: generation

baseline:
  model:
    name: null
    revision: null
    subfolder: null
    file: null
    tokenizer: null
    adapter: null
    random_weights: null
    config: null
    trust_remote_code: null
  precision: fp32
  optimization: eager
  server: {}

data:
  path: null
  column: null
  pair_column: null
  label_column: null
  header: null
  encoding: null
  limit: null
  min_chars: null

timing:
  warmup: null
  runs: null
  max_seconds: 30
  timeout: null
  processes: 1

tracking:
  uri: null
  experiment: null
  experiment_id: null
  run_name: null
  tags: {}

output_dir: outputs
seed: 42
resume: false
dry_run: false
profile: false

hydra:
  job:
    name: runner
  run:
    dir: ${output_dir}/${now:%Y-%m-%d_%H-%M-%S}_${runner.unique:}
  sweep:
    dir: ${output_dir}/${now:%Y-%m-%d_%H-%M-%S}_${runner.unique:}
