# How many seconds of audio a second does Whisper transcribe, in PyTorch and in CTranslate2?
defaults:
  - override /model: whisper_tiny
  - override /workload: generation

cases:
  - optimization=eager
  - optimization=ctranslate2
  - optimization=ctranslate2 precision=int8

timing:
  max_seconds: 15
