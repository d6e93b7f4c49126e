_target_: my_plugin.torchscript.TorchScript
name: torchscript
freeze: true
