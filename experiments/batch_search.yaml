# For best-of-N sampling, what is the largest batch that fits, by model and prompt length?
# It uses the free memory. On a CPU, add hardware.memory_limit=2GiB to keep the trials short.
defaults:
  - override /workload: batch_search

workload:
  do_sample: true
  top_k: 50
  min_batch_size: 1
  max_batch_size: 10000

hydra:
  sweeper:
    params:
      model: distilgpt2,smollm2_135m,flan_t5_small
      workload.input_tokens: 5,55,105,155,205
