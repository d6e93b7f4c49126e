_target_: runner.schemes.rotated.Rotated
name: rotated
block_size: null
float_head: null
rounding: gptq
calibration: null
layers: null
