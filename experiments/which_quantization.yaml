# Which published copy of a model is small, fast and still close to it?
# For your own: baseline.model.name=org/base model.name=org/base-GPTQ,org/base-AWQ,q4_k_m.gguf
# With no names, it takes the files that python examples/save_gguf.py makes.
defaults:
  - override /workload: which_quantization

workload:
  default_new_tokens: 32

timing:
  processes: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: smollm2_135m_q8_0,smollm2_135m_q4_0
