"""Reads users' files into texts, and groups texts into batches."""
