# On GPT-2's vocabulary, is tiktoken faster than Hugging Face tokenizers, and do threads help?
defaults:
  - override /workload: tokenizer

timing:
  max_seconds: 3

hydra:
  sweeper:
    params:
      workload.library: huggingface,tiktoken
      hardware.threads: 1,2
