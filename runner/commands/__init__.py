"""The command line's commands. Each takes the parsed arguments, and returns the exit status."""
