"""Labels as numeric arrays, for training and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.core.metadata import StoredClassWeight
from bpformat.query.label_encoder import Classes, compute_class_weights, factorize_classes, find_class_indices
from bpformat.tables.arrays import from_numpy, get_values
from bpformat.tables.inference.sampling import sample_row_indices
from bpformat.typing import Task


@dataclass(frozen=True)
class EncodedLabels:
    """The labels of some rows as one numeric array."""

    values: np.ndarray
    """Shape (n_rows, n_targets): float64 values in regression, else int32 indices into `classes`."""
    classes: list[Classes]
    """The classes of each target. Empty in regression."""
    class_weight: StoredClassWeight = None

    @classmethod
    def from_columns(
        cls, columns: Sequence[pa.Array], task: Task | None, class_weight: StoredClassWeight = None
    ) -> Self:
        if task == "regression":
            return cls(np.stack([get_values(column).astype(np.float64) for column in columns], 1), [])
        factorized = [factorize_classes([column]) for column in columns]
        values = np.stack([indices for _, [indices] in factorized], 1)
        return cls(values, [classes for classes, _ in factorized], class_weight)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row_indices: np.ndarray) -> Self:
        return replace(self, values=self.values[row_indices])

    @property
    def task(self) -> Task:
        return "classification" if self.classes else "regression"

    @property
    def class_offsets(self) -> np.ndarray:
        """The first output column of each target, followed by the total number of classes."""
        return lengths_to_offsets(list(map(len, self.classes))).astype(np.int32)

    @property
    def output_count(self) -> int:
        """The width of a prediction: one value per target, or one probability per class of each target."""
        return int(self.class_offsets[-1]) or self.values.shape[1]

    @property
    def class_weights(self) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        counts = np.bincount(self.values[:, 0], minlength=len(self.classes[0]))
        return compute_class_weights(self.class_weight, self.classes[0], np.maximum(counts, 1))

    @property
    def row_weights(self) -> np.ndarray | None:
        return None if (weights := self.class_weights) is None else weights[self.values[:, 0]]

    def reindex_classes(self, classes: list[Classes]) -> Self:
        """Re-encode with supersets of the current classes."""
        values = self.values.copy()
        for column, old_classes, new_classes in zip(values.T, self.classes, classes, strict=False):
            column[:] = find_class_indices(old_classes, new_classes)[column]
        return replace(self, values=values, classes=classes)

    def sample_rows(self, count: int, seed: int) -> np.ndarray:
        """Return `count` random row indices, plus extra rows of any rare class."""
        strata = from_numpy(self.values[:, 0]) if len(self.classes) == 1 else None
        return sample_row_indices(len(self), count, seed, strata)
