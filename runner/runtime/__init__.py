"""What predicts, for `runner.load` and in an export. It imports nothing that measures."""
