"""Validation of the parameters of `DeepForestClassifier`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from bpformat._utils.limits import MAX_DEPTH, MAX_TREES
from bpformat._utils.validation import to_list, validate_integer
from bpformat.errors import InputError
from bpformat.forest.cascade import LayerCandidates
from bpformat.forest.layers import MAX_LAYERS

type LayersLike = Literal["auto"] | Iterable[Sequence[int | Sequence[int]]]
"""The string "auto", or each layer's tree count and depth, either of which may be a list of candidates."""

type PriorsLike = Literal["uniform"] | Mapping[Any, float] | ArrayLike | None
"""The relative total weight of each class."""


def validate_layers(layers: LayersLike) -> list[LayerCandidates] | None:
    """Return the candidate sizes of each layer, or None for "auto"."""
    if isinstance(layers, str) and layers == "auto":
        return None
    pairs = [_to_items(pair) for pair in _to_items(layers)]
    if not 1 <= len(pairs) <= MAX_LAYERS or any(len(pair) != 2 for pair in pairs):
        raise InputError(
            f'layers must be "auto" or a list of 1 to {MAX_LAYERS} pairs (trees, depth), got {layers!r:.80}.'
        )
    return [
        LayerCandidates(
            _validate_candidates("trees", trees, MAX_TREES), _validate_candidates("depth", depth, MAX_DEPTH)
        )
        for trees, depth in pairs
    ]


def validate_tolerance(tolerance: object) -> None:
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) <= 1):
        raise InputError(f"tolerance must be a number from 0 to 1, got {tolerance!r}.")


def validate_priors(priors: PriorsLike, classes: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
    """Return the prior of each class, normalized to sum to 1."""
    if priors is None:
        return class_counts / class_counts.sum()
    if isinstance(priors, str) and priors == "uniform":
        return np.full(len(class_counts), 1 / len(class_counts))
    # A Series is matched by its index, like a dict, rather than by position.
    normalized = dict(cast("Mapping[object, float]", priors)) if hasattr(priors, "keys") else priors
    if isinstance(normalized, dict) and len(normalized) == len(classes):
        values: list[Any] = [normalized.get(label) for label in classes]
    else:
        values = _to_items(normalized)
    is_in_range = all(isinstance(value, Real) and 1e-9 <= float(value) <= 1e9 for value in values)
    if len(values) != len(classes) or not is_in_range:
        raise InputError(
            f'priors must be "uniform", or a dict or list with a number from 1e-9 to 1e9 for each of the '
            f"{len(classes)} classes, got {normalized!r:.80}; the first classes are {classes[:5].tolist()}."
        )
    return np.array(values, float) / float(sum(values))


def _validate_candidates(name: str, value: object, maximum: int) -> list[int]:
    """Return the sorted, distinct sizes in an integer or a non-empty list of integers."""
    sizes = _to_items(value) or [value]
    return sorted({validate_integer(f"A layer's {name}", size, 1, maximum) for size in sizes})


def _to_items(value: object) -> list[Any]:
    """Apply `to_list`, but treat None and a mapping as one item, so that validation rejects them."""
    return [value] if value is None or isinstance(value, Mapping) else to_list(value)
