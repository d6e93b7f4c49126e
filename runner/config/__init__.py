"""Turns overrides and YAML into validated jobs."""
