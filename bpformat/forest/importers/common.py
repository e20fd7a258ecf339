"""The result type and helpers of the importers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from bpformat.errors import InputError
from bpformat.forest.structure import Forest

_FLOAT32_OVERFLOW = 2.0**128

type Categories = list[Any]
"""The values of a categorical column, as the user supplied them."""


@dataclass(frozen=True)
class ImportedModel:
    """A forest converted from another library, with the model's description of its input."""

    forest: Forest
    names: list[str] | None
    """The feature names that the model was fitted with. LightGBM replaces their spaces by underscores."""
    categories: dict[int, Categories]
    """For each categorical column, its values in the order of the forest's indices. Any other value is missing."""
    matrix_rule: Literal["", "absent_as_missing", "integers_as_float32"] = ""
    """How the library reads a numeric matrix, if that can change a leaf."""


class ColumnSample(NamedTuple):
    """A column of the table to be encoded, as evidence for what a model does not record."""

    is_categorical: bool = False
    values: frozenset[str] = frozenset()
    """Some of its values, converted by `normalize_value`."""


type ColumnSampler = Callable[[int, str], ColumnSample]
"""Returns the sample for a feature's index and name."""


def normalize_value(value: object) -> str:
    """Return a key that is equal for a value and its cell in a text file."""
    return str(value).strip().casefold().removesuffix(".0")


def make_not_fitted_error(model: object) -> InputError:
    return InputError(f"The {type(model).__name__} is not fitted; call its fit method first.")


def widen_float32_thresholds(thresholds: np.ndarray) -> np.ndarray:
    """Return, for each threshold, the largest float64 `x` with `float32(x) <= threshold`.

    Comparing with the result reproduces a library that casts its input to float32.
    """
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        floor = np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        neighbors = np.array([floor, np.nextafter(floor, np.float32(np.inf))], np.float64)
        midpoint = neighbors.clip(-_FLOAT32_OVERFLOW, _FLOAT32_OVERFLOW).mean(axis=0)
        widened = np.where(midpoint.astype(np.float32) == floor, midpoint, np.nextafter(midpoint, -np.inf))
    return np.where(floor == np.inf, np.inf, widened)


def unpack_bitset(words: np.ndarray) -> np.ndarray:
    """Return the indices of the set bits in an array of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))
