"""Inference of column types, roles, features and the task."""
