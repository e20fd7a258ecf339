"""Conversion of tables to a feature matrix and back, through a stored schema."""
