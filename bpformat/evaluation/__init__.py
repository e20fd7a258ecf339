"""Measurement of the effect of compression on a table's predictive score."""

from bpformat.evaluation.cross_validation import evaluate, score_by_size

__all__ = ["evaluate", "score_by_size"]
