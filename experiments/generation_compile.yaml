# How much faster does SmolLM2 generate when it is compiled, and how near is that to the limit?
# The first run of each compiled job takes a few minutes.
defaults:
  - override /model: smollm2_135m

workload:
  input_tokens: 32
  new_tokens: 64

timing:
  max_seconds: 10

cases:
  - optimization=eager precision=fp32
  - optimization=eager precision=bf16
  - optimization=compile precision=fp32
  - optimization=compile precision=bf16
  - optimization=compile precision=int8
