"""Standardization that neither overflows nor underflows, at any magnitude of the values."""

import math

import numpy as np


def compute_mean_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation of finite values, which is 1 if they are all equal."""
    if not len(values) or values.min() == values.max():
        return float(values[:1].sum()), 1.0
    magnitude = float(np.abs(values).max())  # Keeps the squares from overflowing or underflowing.
    return magnitude * (values / magnitude).mean(), max(magnitude * (values / magnitude).std(), math.ulp(0))


def standardize(
    values: np.ndarray, mean: np.ndarray | float, scale: np.ndarray | float, counts: np.ndarray | int = 1
) -> np.ndarray:
    """Center and scale `values`, each of which is a sum of `counts` numbers."""
    return values / scale - counts * (mean / scale)
