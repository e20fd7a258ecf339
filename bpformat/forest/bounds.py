"""The constraints that a code implies for each feature value of its row."""

from dataclasses import dataclass

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.jit import bare_kernel
from bpformat._utils.parallel import run_parallel
from bpformat.forest.paths import codes_to_leaves, split_row_tasks
from bpformat.forest.structure import Forest
from bpformat.typing import Codes


@dataclass(frozen=True)
class Bounds:
    """Arrays of shape (n_rows, n_columns). A row has a code if and only if all its values are within these bounds."""

    low: np.ndarray
    """The exclusive lower bound of a non-missing value; -inf if unbounded."""
    high: np.ndarray
    """The inclusive upper bound of a non-missing value; inf if unbounded."""
    tested: np.ndarray
    """Whether a split on the code's paths tests the column."""
    may_be_missing: np.ndarray
    must_be_missing: np.ndarray
    """Whether no non-missing value follows these paths. `low` and `high` are then undefined."""
    set_categories: dict[int, np.ndarray]
    """For each column with set tests, the sorted union of their sets."""
    allowed_bits: dict[int, np.ndarray]
    """For each such column, packed bits per row: one for each of `set_categories`, then one for all others."""

    @property
    def is_possible(self) -> np.ndarray:
        """bool per row: False if the code's paths contradict each other."""
        return (self.may_be_missing | ~self.must_be_missing).all(axis=1)

    def get_allowed_categories(self, column: int, category_count: int) -> np.ndarray:
        """Return a mask of shape (n_rows, category_count), for a column with either set or threshold tests.

        If no category is allowed in a row, its value is missing.
        """
        categories = np.arange(category_count)
        if column not in self.set_categories:
            return (self.low[:, column, None] < categories) & (categories <= self.high[:, column, None])
        members = self.set_categories[column]
        bit_indices = np.where(np.isin(categories, members), np.searchsorted(members, categories), len(members))
        return np.unpackbits(self.allowed_bits[column], axis=1).view(bool)[:, bit_indices]


def compute_bounds(forest: Forest, codes: Codes, threads: int | None = None) -> Bounds:
    """Compute the bounds of each code. They take about 20 bytes per value, so pass many codes in chunks."""
    leaves = codes_to_leaves(forest, codes, threads)
    shape = (forest.column_count, len(codes))  # Callers read one column at a time.
    # NaN means no lower bound, which differs from an exclusive bound of -inf.
    low, high = np.full(shape, np.nan), np.full(shape, np.inf)
    tested, may_be_missing = np.zeros(shape, bool), np.ones(shape, bool)

    # Each row of `allowed` concatenates the category masks of all columns with set tests.
    set_categories, masks, mask_offsets = _build_set_masks(forest)
    full_masks = [np.packbits(np.ones(len(members) + 1, bool)) for members in set_categories.values()]
    mask_sizes = np.zeros(forest.column_count, np.int64)
    mask_sizes[list(set_categories)] = [len(mask) for mask in full_masks]
    allowed_offsets = lengths_to_offsets(mask_sizes)
    allowed = np.tile(np.concatenate([np.zeros(0, np.uint8), *full_masks]), (len(codes), 1))

    node_arrays = (forest.tree_offsets, forest.column, forest.test, forest.missing_right, forest.right)
    test_arrays = (forest.thresholds, forest.threshold_offsets, masks, mask_offsets, allowed_offsets)

    def tighten_chunk(row_slice: slice) -> None:
        outputs = low, high, tested, may_be_missing, allowed
        _tighten_bounds(leaves, row_slice.start, row_slice.stop, node_arrays, test_arrays, *outputs)

    run_parallel(tighten_chunk, split_row_tasks(forest, len(codes)), threads)
    must_be_missing = low >= high
    low[np.isnan(low)] = -np.inf
    allowed_bits = {
        column: allowed[:, allowed_offsets[column] : allowed_offsets[column + 1]] for column in set_categories
    }
    for column, bits in allowed_bits.items():
        must_be_missing[column] = ~bits.any(axis=1)
    return Bounds(low.T, high.T, tested.T, may_be_missing.T, must_be_missing.T, set_categories, allowed_bits)


def _build_set_masks(forest: Forest) -> tuple[dict[int, np.ndarray], np.ndarray, np.ndarray]:
    """Return `Bounds.set_categories`, the packed masks of the categories that go right, and each node's mask offset."""
    sets = np.split(forest.set_members, forest.set_offsets[1:-1])
    set_nodes = np.flatnonzero(forest.test < 0)
    set_categories, masks = {}, [np.zeros(0, np.uint8)]
    mask_offsets, total_bytes = np.zeros(forest.node_count, np.int64), 0
    for column in np.unique(forest.column[set_nodes]).tolist():
        nodes = set_nodes[forest.column[set_nodes] == column]
        set_indices, mask_indices = np.unique(~forest.test[nodes], return_inverse=True)
        column_sets = [sets[index] for index in set_indices]
        set_categories[column] = categories = np.unique(np.concatenate(column_sets))
        packed = np.array([np.packbits(np.append(np.isin(categories, members), False)) for members in column_sets])
        mask_offsets[nodes] = total_bytes + mask_indices * packed.shape[1]
        masks.append(packed.ravel())
        total_bytes += packed.size
    return set_categories, np.concatenate(masks), mask_offsets


@bare_kernel
def _tighten_bounds(
    leaves: np.ndarray,
    row_start: int,
    row_stop: int,
    node_arrays: tuple[np.ndarray, ...],
    test_arrays: tuple[np.ndarray, ...],
    low: np.ndarray,
    high: np.ndarray,
    tested: np.ndarray,
    may_be_missing: np.ndarray,
    allowed: np.ndarray,
) -> None:
    """Intersect each row's bounds with the condition of every split on its paths."""
    tree_offsets, columns, test, missing_right, right = node_arrays
    thresholds, threshold_offsets, masks, mask_offsets, allowed_offsets = test_arrays
    for row in range(row_start, row_stop):
        for tree in range(leaves.shape[1]):
            node, leaf = tree_offsets[tree], leaves[row, tree]
            while node != leaf:
                column, goes_right = columns[node], leaf >= right[node]
                tested[column, row] = True
                may_be_missing[column, row] &= goes_right == missing_right[node]
                if test[node] < 0:
                    for byte in range(allowed_offsets[column + 1] - allowed_offsets[column]):
                        mask = masks[mask_offsets[node] + byte]
                        allowed[row, allowed_offsets[column] + byte] &= mask if goes_right else ~mask
                else:
                    threshold = thresholds[threshold_offsets[column] + test[node]]
                    if not goes_right:
                        high[column, row] = min(high[column, row], threshold)
                    elif not low[column, row] >= threshold:  # Also true for NaN.
                        low[column, row] = threshold
                node = right[node] if goes_right else node + 1
