"""The machine that a job runs on: its devices, environment, cache and terminal."""
