"""MLflow: logging results, syncing a store, and serving the UI."""
