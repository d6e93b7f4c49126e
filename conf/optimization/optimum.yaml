_target_: runner.backends.ort.optimum.Optimum
name: optimum
python: .venv-optimum/bin/python
attention: auto
