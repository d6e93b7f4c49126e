"""Causal models as a graph of ONNX Runtime's fused operators, built from their weights."""
