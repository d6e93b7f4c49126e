"""Benchmark a model's speed, memory and fidelity. Importing this package imports no torch."""

__version__ = "0.1.0"
