"""Training: from a table and options to a model and encoded batches."""
