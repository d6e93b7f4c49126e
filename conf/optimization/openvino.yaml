_target_: runner.backends.openvino.OpenVino
name: openvino
python: null
attention: auto
