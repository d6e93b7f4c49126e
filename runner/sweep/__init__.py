"""A command's jobs: their order, resuming, and cluster launchers."""
