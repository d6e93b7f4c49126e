# CUDA where there is a GPU, else the CPU.
name: auto
device: auto
threads: null
device_index: null
device_map: null
memory_limit: null
trim_heap: null
python: null
price_per_hour: null
