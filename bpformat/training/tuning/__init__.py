"""Hyperparameter search on validation folds."""
