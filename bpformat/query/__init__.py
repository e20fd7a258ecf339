"""Query execution: neighbors, predictions and decoded features from a row source."""
