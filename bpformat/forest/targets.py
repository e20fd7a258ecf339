"""The targets that trees are fitted to, with a random projection that bounds their width."""

from typing import NamedTuple, Self

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.jit import bare_kernel
from bpformat._utils.standardization import compute_mean_and_scale, standardize
from bpformat.forest.histogram import MISSING_RANK
from bpformat.typing import Task

_MAX_INDICATOR_CLASSES = 6
_MAX_INDICATOR_COLUMNS = 256
_NO_CLASSES = np.zeros(0, np.uint32)


class Targets(NamedTuple):
    """Numeric outputs or one class for each row. The squared error of class indicators is the Gini impurity."""

    outputs: np.ndarray
    """float32[row, output]."""
    classes: np.ndarray = _NO_CLASSES
    """Used instead of indicator outputs if there are many classes."""
    class_count: int = 0

    @classmethod
    def from_labels(cls, labels: np.ndarray, task: Task | None) -> Self:
        """Convert labels of shape (n_rows, n_targets)."""
        if task != "classification":
            return cls(np.stack(list(map(_standardize, labels.T)), axis=1, dtype=np.float32))
        labels, class_counts = factorize_labels(labels)
        if len(class_counts) == 1 and class_counts[0] > _MAX_INDICATOR_CLASSES:
            return cls(np.zeros((len(labels), 0), np.float32), labels[:, 0].astype(np.uint32), class_counts[0])
        return cls.from_indicators(labels, class_counts)

    @classmethod
    def from_indicators(cls, labels: np.ndarray, class_counts: list[int]) -> Self:
        """One-hot encode class indices. Two classes need only one column. Beyond a limit, several share one."""
        offsets = lengths_to_offsets([count if count > 2 else 1 for count in class_counts])
        outputs = np.zeros((len(labels), min(offsets[-1], _MAX_INDICATOR_COLUMNS)), np.float32)
        for indices, count, offset in zip(labels.T, class_counts, offsets, strict=False):
            columns, values = (offset + indices, 1) if count > 2 else (offset, indices)
            outputs[np.arange(len(labels)), columns % outputs.shape[1]] += values
        return cls(outputs)

    @classmethod
    def from_ranks(cls, ranks: np.ndarray) -> Self:
        """Use the standardized features as targets, for clustering. A missing value becomes its column's mean."""
        outputs = np.zeros(ranks.shape[::-1], np.float32)
        for column, column_ranks in enumerate(ranks):
            is_present = column_ranks != MISSING_RANK
            outputs[is_present, column] = _standardize(column_ranks[is_present])
        return cls(outputs)

    def limit_width(self, max_width: int, rng: np.random.Generator) -> Self:
        """Replace more than `max_width` outputs by a count sketch, which preserves expected distances."""
        row_count, width = self.outputs.shape
        if width <= max_width:
            return self
        sketch, signs = np.zeros((row_count, max_width), np.float32), rng.choice(np.array([-1, 1], np.float32), width)
        _add_to_sketch(self.outputs, (rng.permutation(width) % max_width).astype(np.uint32), signs, sketch)
        return self._replace(outputs=sketch)


def factorize_labels(labels: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Renumber the classes of each target from 0, and count them."""
    indices = np.stack([np.unique(column, return_inverse=True)[1] for column in labels.T], axis=1)
    return indices, (indices.max(axis=0) + 1).tolist()


def _standardize(values: np.ndarray) -> np.ndarray:
    return standardize(values, *compute_mean_and_scale(values))


@bare_kernel
def _add_to_sketch(outputs: np.ndarray, buckets: np.ndarray, signs: np.ndarray, sketch: np.ndarray) -> None:
    for row in range(len(outputs)):
        for output in range(len(buckets)):
            sketch[row, buckets[output]] += signs[output] * outputs[row, output]
