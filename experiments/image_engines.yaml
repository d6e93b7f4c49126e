# How many images a second does a classifier get through, in PyTorch and in ONNX Runtime?
defaults:
  - override /model: resnet_50
  - override /workload: encoder

cases:
  - optimization=eager
  - optimization=onnx
  - optimization=onnx precision=int8

data:
  limit: 32

timing:
  max_seconds: 10
