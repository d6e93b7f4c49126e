# What is the fastest way for SmolLM2 to answer one prompt at a time, with 95% of its tokens kept?
defaults:
  - override /model: smollm2_135m
  - override /workload: tune

workload:
  batch_size: 1
  min_agreement: 0.95
