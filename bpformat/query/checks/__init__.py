"""Data checks: drift, outliers and label errors."""
