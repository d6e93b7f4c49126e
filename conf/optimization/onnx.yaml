_target_: runner.backends.ort.runtime.Onnx
name: onnx
python: null
attention: auto
