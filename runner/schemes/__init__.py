"""The built-in quantization schemes. `runner.backends.scheme` says what one is."""
