"""The simulated data of benchmarks/coverage.py. Each case calls the code that a job does."""
