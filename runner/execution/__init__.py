"""Worker processes: starting them, keeping them apart, and pooling their results."""
