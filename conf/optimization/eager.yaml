_target_: runner.backends.pytorch.Eager
name: eager
python: null
attention: auto
draft: null
draft_tokens: null
prefix_cache: false
