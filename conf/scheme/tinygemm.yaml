_target_: runner.schemes.packed.TinyGemm
name: tinygemm
block_size: null
