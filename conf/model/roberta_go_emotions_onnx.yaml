defaults: [auto, _self_]
name: SamLowe/roberta-base-go_emotions-onnx
file: onnx/model.onnx
