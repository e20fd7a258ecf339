"""Table readers and writers, one module for each format."""
