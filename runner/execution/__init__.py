"""Worker processes: starting them, isolating them, and pooling their results."""
