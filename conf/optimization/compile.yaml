_target_: runner.backends.compiled.Compiled
name: compile
python: null
attention: auto
