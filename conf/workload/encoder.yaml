_target_: runner.workloads.encoder.Encoder
name: encoder
batch_size: null
token_budget: null
sort_by_length: true
max_length: null
pooling: null
workers: 1
