"""Decoding of bit-packed codes to leaves."""

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import make_read_only, split_range
from bpformat._utils.jit import bare_kernel
from bpformat._utils.parallel import run_parallel
from bpformat.errors import InputError
from bpformat.forest.encoder import leaves_to_codes
from bpformat.forest.structure import LEAF, Forest
from bpformat.typing import Codes

_STEPS_PER_TASK = 1 << 22


def codes_to_leaves(forest: Forest, codes: Codes, threads: int | None = None) -> NDArray[np.int32]:
    """Return the node index of each code's leaf in each tree, with shape (n_rows, n_trees).

    Arbitrary bytes decode to some leaf, because the bits after the end of a path are ignored.
    """
    if codes.dtype != np.uint8 or codes.ndim != 2 or codes.shape[1] != forest.code_bytes:
        raise InputError(
            f"codes must be uint8 of shape (n_rows, {forest.code_bytes}), got {codes.dtype} of shape {codes.shape}."
        )
    codes = make_read_only(np.ascontiguousarray(codes).view())
    leaves = np.empty((len(codes), forest.tree_count), np.int32)
    forest_arguments = (forest.first_byte_nodes, forest.column, forest.right, forest.depth)

    def decode_chunk(row_slice: slice) -> None:
        _follow_paths(codes[row_slice], *forest_arguments, leaves[row_slice])

    run_parallel(decode_chunk, split_row_tasks(forest, len(codes)), threads)
    return leaves


def are_well_formed(forest: Forest, codes: Codes, threads: int | None = None) -> np.ndarray:
    """Return, for each code, whether every path is padded with its last bit and the trailing bits are zero.

    `Bounds.is_possible` detects paths that contradict each other.
    """
    return (leaves_to_codes(forest, codes_to_leaves(forest, codes, threads)) == codes).all(axis=1)


def split_row_tasks(forest: Forest, row_count: int) -> list[slice]:
    """Split `range(row_count)` into slices whose paths take a bounded number of steps to traverse."""
    return split_range(row_count, max(1, _STEPS_PER_TASK // forest.code_bits))


@bare_kernel
def _follow_paths(
    codes: np.ndarray,
    first_byte_nodes: np.ndarray,
    column: np.ndarray,
    right: np.ndarray,
    depth: int,
    leaves: np.ndarray,
) -> None:
    last_byte = np.uint64(codes.shape[1] - 1)
    for row in range(len(codes)):
        for tree in range(len(first_byte_nodes)):
            bit = tree * depth
            byte = np.uint64(bit >> 3)
            two_bytes = np.int64(codes[row, byte]) << 8 | codes[row, min(byte + np.uint64(1), last_byte)]
            node, bit = first_byte_nodes[tree, np.uint8(two_bytes >> (8 - (bit & 7)))], bit + 8
            while depth > 8 and column[node] != LEAF:
                goes_right = (codes[row, bit >> 3] >> (7 - (bit & 7))) & 1
                node += 1 + goes_right * (right[node] - node - 1)  # Avoids an unpredictable branch.
                bit += 1
            leaves[row, tree] = node
