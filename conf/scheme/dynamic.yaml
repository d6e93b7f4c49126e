_target_: runner.schemes.dynamic.Dynamic
name: dynamic
block_size: null
float_head: null
rounding: gptq
calibration: null
layers: null
