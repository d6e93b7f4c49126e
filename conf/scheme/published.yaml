_target_: runner.schemes.published.Published
name: published
float_head: null
float_activations: null
