# How many requests a second can llama-server take? First run: python examples/save_gguf.py
# For a server that runs, add: optimization=server optimization.url=<its address> model.file=null
defaults:
  - override /workload: load_test
  - override /optimization: llama_cpp

model:
  file: outputs/checkpoints/smollm2-q8_0.gguf

workload:
  find_rate: true
  new_tokens: 16
  max_ttft_ms: 2000
  max_inter_token_ms: 250
