# On a GPU, which back end, batch size and worker count label emotions fastest?
defaults:
  - override /workload: encoder
  - override /hardware: cuda

cases:
  - model=roberta_go_emotions optimization=eager precision=fp32
  - model=roberta_go_emotions optimization=compile precision=tf32
  - model=roberta_go_emotions_onnx optimization=onnx precision=fp32
  - model=roberta_go_emotions_onnx_fp16 optimization=onnx precision=fp16

hydra:
  sweeper:
    params:
      workload.batch_size: 1,2,4,8,16,32
      workload.workers: 1,2,4
