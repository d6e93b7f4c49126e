# How much faster is FLAN-T5 small on CTranslate2, and does it keep its answers?
defaults:
  - override /model: flan_t5_small
  - override /workload: agreement
  - override /optimization: ctranslate2

hydra:
  sweeper:
    params:
      precision: fp32,int8
