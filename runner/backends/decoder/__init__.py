"""Causal models as plain weights, from which a back end builds a graph of its own."""
