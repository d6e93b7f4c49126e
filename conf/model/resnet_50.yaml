defaults: [auto, _self_]
name: microsoft/resnet-50
