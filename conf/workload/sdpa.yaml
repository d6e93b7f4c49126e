_target_: runner.workloads.sdpa.Sdpa
name: sdpa
batch_size: 1
input_tokens: 512
heads: 12
head_dim: 64
causal: false
padding_share: 0.0
