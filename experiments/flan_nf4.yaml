# Is NF4 worth it for FLAN-T5 small: what does it save, and what does it change?
defaults:
  - override /model: flan_t5_small
  - override /precision: nf4
  - override /workload: agreement

# Fidelity uses every prompt. Speed is timed on a subset, so that a first run is short.
workload:
  timed_items: 2
  timed_tokens: 16

timing:
  max_seconds: 2
