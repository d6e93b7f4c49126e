defaults: [auto, _self_]
name: joaopn/roberta-base-go_emotions-onnx-fp16
file: model.onnx
tokenizer: SamLowe/roberta-base-go_emotions
