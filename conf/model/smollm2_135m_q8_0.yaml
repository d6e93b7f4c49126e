# examples/save_gguf.py makes the file.
defaults: [smollm2_135m, _self_]
file: outputs/checkpoints/smollm2-q8_0.gguf
