"""The Python API, whose names `runner` exports."""
