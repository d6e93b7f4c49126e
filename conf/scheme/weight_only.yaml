_target_: runner.schemes.weight_only.WeightOnly
name: weight_only
block_size: null
float_head: null
rounding: gptq
calibration: null
layers: null
