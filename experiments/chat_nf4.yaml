# Does NF4 keep a chat model's answers? Add model.adapter for a LoRA, and data.path for your chats.
defaults:
  - override /model: smollm2_135m
  - override /workload: agreement
  - override /precision: nf4

data:
  limit: 8

workload:
  new_tokens: 32
  timed_items: 2
  timed_tokens: 8
