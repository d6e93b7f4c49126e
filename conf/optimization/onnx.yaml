_target_: runner.backends.ort.runtime.Onnx
name: onnx
python: null
attention: auto
draft: null
draft_tokens: null
prefix_cache: false
