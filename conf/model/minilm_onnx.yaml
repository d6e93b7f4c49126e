defaults: [auto, _self_]
name: Xenova/all-MiniLM-L6-v2
file: onnx/model.onnx
