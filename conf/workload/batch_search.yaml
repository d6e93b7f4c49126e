defaults: [generation, _self_]
_target_: runner.workloads.batch_search.BatchSearch
name: batch_search
default_new_tokens: 10
input_tokens: 128
min_batch_size: 1
max_batch_size: 10000
tolerance: 0.05
max_latency_ms: null
train: false
lora_rank: null
gradient_checkpointing: null
