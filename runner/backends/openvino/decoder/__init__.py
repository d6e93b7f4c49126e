"""Causal generation in OpenVINO, with a graph and a loop of our own."""
