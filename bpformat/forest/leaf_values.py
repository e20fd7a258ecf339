"""The class probabilities at each leaf. They are sparse, because a deep leaf has few of possibly many classes."""

from collections.abc import Buffer, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import lengths_to_offsets, make_read_only, split_range
from bpformat._utils.jit import bare_kernel
from bpformat._utils.limits import MAX_COLUMNS
from bpformat._utils.parallel import run_parallel
from bpformat.errors import InputError

_ARRAY_TYPES = {"leaf_sizes": "<i4", "classes": "<i4", "shares": "<f4"}
_LEAVES_PER_TASK = 1 << 20


@dataclass(frozen=True, eq=False)
class LeafValues:
    """A (n_leaves, n_classes) matrix in CSR form, with leaves in node order. Invalid arrays raise `InputError`."""

    class_count: int
    offsets: NDArray[np.int64]
    """The index of each leaf's first entry, followed by the entry count."""
    classes: NDArray[np.int32]
    """The class index of each entry."""
    probabilities: NDArray[np.float32]
    """The probability of each entry, from 0 to 1."""

    def __post_init__(self) -> None:
        offsets, classes, probabilities = self.offsets, self.classes, self.probabilities
        covers_entries = offsets[0] == 0 and offsets[-1] == len(classes) == len(probabilities)
        if not (covers_entries and (offsets[1:] >= offsets[:-1]).all()):
            raise InputError(
                f"Leaf sizes must be non-negative and sum to the number of classes ({len(classes)}) "
                f"and of probabilities ({len(probabilities)}) in the leaf values."
            )
        if not 1 <= self.class_count <= MAX_COLUMNS:
            raise InputError(f"class_count must be from 1 to {MAX_COLUMNS}, got {self.class_count}.")
        if not ((classes >= 0) & (classes < self.class_count)).all():
            raise InputError(f"The class indices of leaf values must be from 0 to {self.class_count - 1}.")
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise InputError("The probabilities of leaf values must be from 0 to 1.")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Buffer]) -> Self:
        """Invert `to_arrays`. Each array may be any buffer that contains its bytes."""
        leaf_sizes, classes, probabilities = (
            np.frombuffer(arrays[key], dtype).copy() for key, dtype in _ARRAY_TYPES.items()
        )
        class_count = np.frombuffer(arrays["class_count"], "<i8").item()
        return cls(class_count, lengths_to_offsets(leaf_sizes), classes, probabilities)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by on-disk key."""
        arrays: dict[str, np.ndarray] = {
            "leaf_sizes": np.diff(self.offsets),
            "classes": self.classes,
            "shares": self.probabilities,
        }
        typed_arrays = {key: array.astype(_ARRAY_TYPES[key], copy=False) for key, array in arrays.items()}
        return {"class_count": np.array([self.class_count], "<i8"), **typed_arrays}

    @classmethod
    def from_assignments(
        cls, assignments: Iterable[tuple[int, np.ndarray, np.ndarray]], labels: np.ndarray, class_count: int
    ) -> Self:
        """Compute the weighted class frequencies of the rows in each leaf.

        `assignments` has one item per tree: its leaf count, each row's leaf index and each row's weight.
        """
        arrays_by_tree = []
        for leaf_count, leaf_indices, weights in assignments:
            row_indices = np.flatnonzero(weights)
            row_keys = leaf_indices[row_indices].astype(np.int64) * class_count + labels[row_indices]
            entry_keys, row_entries = np.unique(row_keys, return_inverse=True)
            leaves, classes = np.divmod(entry_keys, class_count)
            entry_weights = np.bincount(row_entries, weights[row_indices])
            probabilities = entry_weights / np.bincount(leaves, entry_weights)[leaves]
            leaf_sizes = np.bincount(leaves, minlength=leaf_count).astype(np.int32)
            arrays_by_tree.append((leaf_sizes, classes.astype(np.int32), probabilities.astype(np.float32)))
        all_sizes, all_classes, all_probabilities = map(np.concatenate, zip(*arrays_by_tree, strict=True))
        return cls(class_count, lengths_to_offsets(all_sizes), all_classes, all_probabilities)

    @property
    def leaf_count(self) -> int:
        return len(self.offsets) - 1

    def average_probabilities(self, leaves: np.ndarray, threads: int | None = None) -> NDArray[np.float64]:
        """Return the mean over each row's leaves, with shape (n_rows, n_classes).

        Negative leaf indices are skipped. A row with no other index gives NaN.
        """
        means = np.zeros((len(leaves), self.class_count))
        entries = list(map(make_read_only, (self.offsets, self.classes, self.probabilities)))

        def average_chunk(row_slice: slice) -> None:
            _average_entries(leaves[row_slice], *entries, means[row_slice])

        run_parallel(average_chunk, split_range(len(leaves), max(1, _LEAVES_PER_TASK // leaves.shape[1])), threads)
        return means


@bare_kernel
def _average_entries(
    leaves: np.ndarray, offsets: np.ndarray, classes: np.ndarray, probabilities: np.ndarray, means: np.ndarray
) -> None:
    for row in range(len(leaves)):
        leaf_count = 0
        for tree in range(leaves.shape[1]):
            leaf = leaves[row, tree]
            if leaf >= 0:
                leaf_count += 1
                for entry in range(offsets[leaf], offsets[leaf + 1]):
                    means[row, classes[entry]] += probabilities[entry]
        for class_index in range(means.shape[1]):
            means[row, class_index] /= leaf_count
