"""ONNX Runtime: by itself, and through Optimum."""
