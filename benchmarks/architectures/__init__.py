"""Runs a tiny model of each type in transformers' tables on each back end. See `__main__`."""
