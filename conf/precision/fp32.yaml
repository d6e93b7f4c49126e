# Each file in conf/scheme adds its own keys.
name: fp32
format: fp32
compute_dtype: null
autocast: null
recipe: null
