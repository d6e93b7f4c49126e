_target_: runner.workloads.tokenizer.Tokenizer
name: tokenizer
library: huggingface
encoding: null
batch_size: 1000
