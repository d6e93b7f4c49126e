_target_: runner.backends.pytorch.Eager
name: eager
python: null
attention: auto
