# With no name, the workload's default model is used.
name: null
revision: null
subfolder: null
file: null
tokenizer: null
adapter: null
random_weights: false
config: null
generation_config: null
trust_remote_code: false
preset: null
