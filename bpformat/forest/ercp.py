"""The ERCP matrix: an indicator column for each node, set for the rows whose path contains the node."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import make_read_only
from bpformat._utils.jit import bare_kernel
from bpformat._utils.parallel import run_parallel
from bpformat.errors import InputError
from bpformat.forest.paths import split_row_tasks
from bpformat.forest.structure import Forest

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def get_node_columns(forest: Forest) -> NDArray[np.uint32]:
    """Return each node's matrix column. Within a tree, the order is the imported model's, or else preorder."""
    if forest.node_numbers is None:
        return np.arange(forest.node_count, dtype=np.uint32)
    return (np.repeat(forest.tree_offsets[:-1], np.diff(forest.tree_offsets)) + forest.node_numbers).astype(np.uint32)


def build_node_indicator(forest: Forest, leaves: np.ndarray, threads: int | None = None) -> "csr_array":
    """Return the (n_rows, n_nodes) matrix, with sorted indices.

    Its dtype is the smallest signed integer type in which the dot product of two rows cannot overflow.
    """
    from scipy.sparse import csr_array

    leaves = _validate_leaves(forest, leaves)
    row_slices = split_row_tasks(forest, len(leaves))
    column, level, splits = get_node_columns(forest), make_read_only(forest.level), np.flatnonzero(~forest.is_leaf)
    parent = np.zeros(forest.node_count, np.uint32)  # Indexed by matrix column, so that each step is one load.
    parent[column[splits + 1]] = parent[column[forest.right[splits]]] = column[splits]
    row_offsets = np.zeros(len(leaves) + 1, np.int64)

    def count_chunk(row_slice: slice) -> None:
        _count_path_nodes(leaves[row_slice], level, row_offsets[1:][row_slice])

    run_parallel(count_chunk, row_slices, threads)
    np.cumsum(row_offsets, out=row_offsets)
    indices = np.empty(row_offsets[-1], np.int32 if row_offsets[-1] <= np.iinfo(np.int32).max else np.int64)
    data = np.empty(len(indices), np.min_scalar_type(-2 * forest.tree_count * (forest.depth + 1)))

    def fill_chunk(row_slice: slice) -> None:
        entries = slice(row_offsets[row_slice.start], row_offsets[row_slice.stop])
        _write_path_nodes(leaves[row_slice], level, column, parent, indices[entries])
        data[entries] = 1

    run_parallel(fill_chunk, row_slices, threads)
    matrix = csr_array((data, indices, row_offsets.astype(indices.dtype)), shape=(len(leaves), forest.node_count))
    if (parent <= np.arange(forest.node_count)).all():
        matrix.has_canonical_format = True
    else:
        matrix.sort_indices()
    return matrix


def _validate_leaves(forest: Forest, leaves: np.ndarray) -> NDArray[np.uint32]:
    if leaves.ndim != 2 or leaves.shape[1] != forest.tree_count or leaves.dtype.kind not in "iu":
        raise InputError(
            f"leaves must be integers of shape (n_rows, {forest.tree_count}), "
            f"got {leaves.dtype} of shape {leaves.shape}."
        )
    offsets = forest.tree_offsets
    if len(leaves) and ((leaves.min(axis=0) < offsets[:-1]) | (leaves.max(axis=0) >= offsets[1:])).any():
        raise InputError("A node index in leaves is outside its tree; pass leaves that were computed with this forest.")
    return np.ascontiguousarray(leaves, np.int32).view(np.uint32)  # numba checks signed indices for wraparound.


@bare_kernel
def _count_path_nodes(leaves: np.ndarray, level: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(leaves)):
        count = leaves.shape[1]
        for tree in range(leaves.shape[1]):
            count += level[leaves[row, tree]]
        counts[row] = count


@bare_kernel
def _write_path_nodes(
    leaves: np.ndarray, level: np.ndarray, column: np.ndarray, parent: np.ndarray, indices: np.ndarray
) -> None:
    """Write the matrix columns of each path to `indices`, iterating backward from the leaf to the root."""
    start = 0
    for row in range(len(leaves)):
        for tree in range(leaves.shape[1]):
            leaf = leaves[row, tree]
            node, end = column[leaf], start + level[leaf]
            for position in range(end, start - 1, -1):
                indices[np.uint64(position)] = node
                node = parent[node]
            start = end + 1
