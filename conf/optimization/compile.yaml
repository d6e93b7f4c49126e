_target_: runner.backends.compiled.Compiled
name: compile
python: null
attention: auto
draft: null
draft_tokens: null
prefix_cache: false
