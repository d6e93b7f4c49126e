name: fp32
format: fp32
compute_dtype: null
double_quant: null
autocast: null
recipe: null
block_size: null
float_head: null
