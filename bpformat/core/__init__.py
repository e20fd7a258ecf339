"""The in-memory representation of a dataset: metadata, batches and row sources."""
