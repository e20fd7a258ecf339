"""The parameters of ``predictor="blend"``, as specified in `spec/blend.md`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.standardization import standardize
from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import check_integrity
from bpformat.tables.field import RecordValue

_MAX_K = 1024
_MAX_K_VALUES = 16
_MAX_MAGNITUDE = 1e6  # Keeps every sum of products finite.


@dataclass(frozen=True, eq=False)
class Blend:
    """Leaf scores, and the coefficients that combine them with neighbor votes.

    There is one output for each class of each target or, in regression, for each target.
    """

    classes: list[list[RecordValue]]
    """The classes of each target that have scores. Empty in regression."""
    intercepts: np.ndarray
    """float64 per output: the logarithm of the class's frequency, or the target's mean."""
    scales: np.ndarray
    """float64 per output: 1, or the target's standard deviation."""
    leaf_scores: np.ndarray
    """float16[output, leaf], with the leaves of all trees in node order."""
    k_values: tuple[int, ...]
    coefficients: np.ndarray
    """Of the sum of the leaf scores, the intercept, the vote for each k, and the mean residual for each k."""

    @classmethod
    def from_record(
        cls, record: dict[str, Any], scores: np.ndarray | bytes, target_count: int, leaf_count: int
    ) -> Self:
        """Invert `to_record` and `pack_scores`. Call it within `parse_as`."""
        classes, k_values = [list(values) for values in record["classes"]], tuple(record["k"])
        intercepts, scales, coefficients = (
            np.array(record[key], np.float64) for key in ("intercepts", "scales", "coefficients")
        )
        output_count = sum(map(len, classes)) if classes else target_count
        planes = np.frombuffer(scores, np.uint8).reshape(2, output_count, leaf_count)
        leaf_scores = np.stack(tuple(planes), axis=2).view("<f2")[..., 0]
        check_integrity(
            len(classes) in (0, target_count)
            and all(len(set(values)) == len(values) for values in classes)
            and intercepts.shape == scales.shape == (output_count,)
            and 1 <= len(k_values) <= _MAX_K_VALUES
            and all(is_integer_in_range(k, 1, _MAX_K) for k in k_values)
            and coefficients.shape == (2 + 2 * len(k_values),),
            "the arrays of the blend do not match its targets and k values",
        )
        check_integrity(
            all(np.isfinite(array).all() for array in (intercepts, scales, leaf_scores))
            and (scales > 0).all()
            and (np.abs(np.append(coefficients, intercepts if classes else 0)) <= _MAX_MAGNITUDE).all(),
            "a value of the blend is out of range",
        )
        return cls(classes, intercepts, scales, leaf_scores, k_values, coefficients)

    def to_record(self) -> dict[str, object]:
        arrays = {"intercepts": self.intercepts, "scales": self.scales, "coefficients": self.coefficients}
        return {"classes": self.classes, "k": list(self.k_values)} | {
            key: array.tolist() for key, array in arrays.items()
        }

    def pack_scores(self) -> bytes:
        """Return the low bytes of the leaf scores, then the high bytes, which compress better when together."""
        return np.moveaxis(self.leaf_scores.astype("<f2")[..., None].view(np.uint8), 2, 0).tobytes()

    @cached_property
    def class_offsets(self) -> np.ndarray:
        """The first output of each target, followed by the number of classes."""
        return lengths_to_offsets(list(map(len, self.classes)))

    def standardize(self, labels: np.ndarray, counts: np.ndarray | int = 1) -> np.ndarray:
        """Convert sums of `counts` numeric labels to the unit of the leaf scores. Class labels are unchanged."""
        return labels if self.classes else standardize(labels, self.intercepts, self.scales, counts)

    def select_classes(self, classes: Sequence[Sequence[RecordValue]]) -> Self:
        """Keep only `classes`, which has a subset of the classes of each target."""
        outputs = [
            offset + stored.index(value)
            for offset, stored, values in zip(self.class_offsets, self.classes, classes, strict=False)
            for value in values
        ]
        arrays = {name: getattr(self, name)[outputs] for name in ("intercepts", "scales", "leaf_scores")}
        return replace(self, classes=list(map(list, classes)), **arrays)
