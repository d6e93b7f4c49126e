_target_: runner.backends.native.Native
name: native
python: null
attention: auto
draft: null
draft_tokens: null
prefix_cache: false
