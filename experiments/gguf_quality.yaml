# Which GGUF quantization keeps SmolLM2's answers? First run: python examples/save_gguf.py
# For your own files, set model.file, and model.name to the checkpoint that they come from.
defaults:
  - override /model: smollm2_135m
  - override /workload: agreement
  - override /optimization: llama_cpp

workload:
  new_tokens: 32
  timed_items: 2
  timed_tokens: 16

hydra:
  sweeper:
    params:
      model.file: outputs/checkpoints/smollm2-f16.gguf,outputs/checkpoints/smollm2-q8_0.gguf,outputs/checkpoints/smollm2-q4_0.gguf
