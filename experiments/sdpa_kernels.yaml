# Which attention kernel is fastest, with and without a causal mask, and how exact is it?
# efficient and cudnn need CUDA. On a GPU, add precision=fp16, which flash and cudnn need.
defaults:
  - override /workload: sdpa

workload:
  input_tokens: 1024

timing:
  max_seconds: 3

hydra:
  sweeper:
    params:
      workload.causal: false,true
      optimization.attention: auto,flash,efficient,cudnn,math
