"""Turns users' files and callers' values into the inputs of a model."""
