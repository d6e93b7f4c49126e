"""Files to texts, and texts to batches."""
