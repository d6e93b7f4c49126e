_target_: runner.schemes.bnb.BitsAndBytes
name: bitsandbytes
double_quant: null
