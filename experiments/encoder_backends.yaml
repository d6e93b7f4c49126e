# Which back end and batch size get a classifier through comments fastest?
defaults:
  - override /model: distilbert_sst2
  - override /workload: encoder

timing:
  max_seconds: 15

hydra:
  sweeper:
    params:
      optimization: eager,compile,onnx
      workload.batch_size: 1,2,4,8,16,32
