_target_: runner.schemes.smooth.Smooth
name: smooth
block_size: null
float_head: null
rounding: gptq
calibration: null
layers: null
