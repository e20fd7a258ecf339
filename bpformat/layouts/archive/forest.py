"""Lossless compression of a forest (`spec/archive.md`, section 4)."""

from collections.abc import Sequence

import numpy as np

from bpformat._utils import limits
from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.jit import bare_kernel, inline
from bpformat.errors import InputError, check_integrity, parse_as
from bpformat.forest.structure import LEAF, Forest
from bpformat.layouts.archive import floats
from bpformat.layouts.archive.coder import (
    ArithmeticCoder,
    Contexts,
    choose_index_bits,
    code_in_range,
    code_up_to,
    combine_keys,
    create_tables,
    hash_key,
)
from bpformat.layouts.archive.integers import code_counts, code_deltas, code_runs, code_symbols, code_words

_LEARNING_RATE = 1536
_MAX_BITS_PER_NODE = 64
# Beyond the exempt items, the stream's length bounds their count, so a few corrupt bytes cannot allocate gigabytes.
_EXEMPT_ITEM_COUNT = 1 << 22
_MAX_ITEMS_PER_BYTE = 64
_ROOT_LEVEL = 3  # The path starts with zero rows, so that every node has three ancestors to use as contexts.
_COLUMN, _TEST, _SIDE, _EDGE_KEY, _PATH_HASH = range(5)


def pack_forest(forest: Forest) -> bytes:
    coder = ArithmeticCoder()
    threshold_counts, set_sizes = np.diff(forest.threshold_offsets), np.diff(forest.set_offsets)
    counts = (forest.node_count, forest.column_count, len(forest.thresholds), len(set_sizes), len(forest.set_members))
    if max(counts) > limits.MAX_NODES:
        raise InputError(
            f"The forest has {max(counts)} thresholds or set members, which exceeds the archive limit of "
            f"{limits.MAX_NODES}; use the mapped layout."
        )
    code_counts(coder, forest.depth, forest.node_numbers is not None, *counts)
    code_words(coder, threshold_counts)
    _code_thresholds(coder, *floats.encode_floats(forest.thresholds, threshold_counts), threshold_counts)
    code_words(coder, set_sizes)
    _code_set_members(coder, forest.set_members.astype(np.int64), set_sizes)
    node_arrays = (forest.column.astype(np.int32), forest.test.astype(np.int32), forest.missing_right.astype(bool))
    _code_trees(coder, forest.depth, *node_arrays, threshold_counts, len(set_sizes))
    if forest.node_numbers is not None:
        code_deltas(coder, forest.node_numbers[_compute_level_order(forest)].astype(np.int64))
    return coder.finish(_compute_min_bytes(counts))


def unpack_forest(data: bytes | np.ndarray) -> Forest:
    """Invert `pack_forest`, or raise `CorruptFileError`."""
    coder = ArithmeticCoder(data)
    depth, has_node_numbers, *counts = code_counts(coder, *[0] * 7)
    node_count, column_count, threshold_count, set_count, member_count = counts
    is_within_limits = (
        1 <= depth <= limits.MAX_DEPTH and max(counts) <= limits.MAX_NODES and column_count <= limits.MAX_COLUMNS
    )
    check_integrity(
        is_within_limits and has_node_numbers <= 1,
        f"the forest declares out-of-range values: depth {depth}, {node_count} nodes, {column_count} columns, "
        f"{threshold_count} thresholds, {set_count} sets, {member_count} set members, has_numbers {has_node_numbers}",
    )
    min_bytes = _compute_min_bytes(counts)
    check_integrity(
        min_bytes <= len(data), f"the forest declares counts that need at least {min_bytes} bytes, got {len(data)}"
    )
    threshold_counts = _decode_lengths(coder, column_count, threshold_count)
    integers, encodings = np.zeros(threshold_count, np.int64), np.zeros(column_count, np.int64)
    thresholds = _code_thresholds(coder, integers, encodings, threshold_counts)
    set_sizes = _decode_lengths(coder, set_count, member_count)
    members = _code_set_members(coder, np.zeros(member_count, np.int64), set_sizes)
    node_arrays = (np.zeros(node_count, np.int32), np.zeros(node_count, np.int32), np.zeros(node_count, bool))
    _code_trees(coder, depth, *node_arrays, threshold_counts, set_count)
    threshold_offsets, set_offsets = lengths_to_offsets(threshold_counts), lengths_to_offsets(set_sizes)
    arrays = (*node_arrays, thresholds, threshold_offsets, _narrow_to_int32(members), set_offsets)
    with parse_as("forest"):
        forest = Forest(depth, *arrays)
        if has_node_numbers:
            node_numbers = np.empty(node_count, np.int32)
            level_order_numbers = _narrow_to_int32(code_deltas(coder, np.zeros(node_count, np.int64)))
            node_numbers[_compute_level_order(forest)] = level_order_numbers
            forest = Forest(depth, *arrays, node_numbers=node_numbers)
    coder.finish(min_bytes)
    return forest


def _compute_min_bytes(counts: Sequence[int]) -> int:
    return (sum(counts) - _EXEMPT_ITEM_COUNT) // _MAX_ITEMS_PER_BYTE


def _decode_lengths(coder: ArithmeticCoder, count: int, total: int) -> np.ndarray:
    lengths = code_words(coder, np.zeros(count, np.int64))
    is_valid = ((lengths >= 0) & (lengths <= total)).all() and lengths.sum() == total
    check_integrity(is_valid, f"the forest's threshold counts or set sizes do not sum to the declared {total}")
    return lengths


def _narrow_to_int32(values: np.ndarray) -> np.ndarray:
    check_integrity(not (values >> 31).any(), "the forest has a set member or node number outside 0 to 2**31 - 1")
    return values.astype(np.int32)


def _compute_level_order(forest: Forest) -> np.ndarray:
    """Return each tree's nodes in breadth-first order, which is close to how boosting libraries number them."""
    return np.lexsort((forest.level, np.repeat(np.arange(forest.tree_count), np.diff(forest.tree_offsets))))


def _code_thresholds(
    coder: ArithmeticCoder, integers: np.ndarray, encodings: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    encodings[counts > 0] = code_symbols(coder, encodings[counts > 0], floats.BINARY_ENCODING)
    integers = code_runs(coder, integers, counts, floats.get_radixes(encodings))
    return floats.decode_floats(integers, counts, encodings, np.dtype(np.float64))


def _code_set_members(coder: ArithmeticCoder, members: np.ndarray, set_sizes: np.ndarray) -> np.ndarray:
    return code_runs(coder, members, set_sizes, np.ones(len(set_sizes)))


def _code_trees(
    coder: ArithmeticCoder,
    depth: int,
    columns: np.ndarray,
    tests: np.ndarray,
    missing_right: np.ndarray,
    threshold_counts: np.ndarray,
    set_count: int,
) -> None:
    path = np.zeros((_ROOT_LEVEL + depth + 1, 5), np.int64)
    missing_bounds = np.full((max(len(threshold_counts), 1), 2), [-1, 1 << 31])
    tables = create_tables(choose_index_bits(4 * len(columns)), _LEARNING_RATE)
    forest_args = (columns, tests, missing_right, threshold_counts, set_count)
    model_args = (path, missing_bounds, np.array([_ROOT_LEVEL, 0]), tables)
    coder.run_kernel(_code_nodes, len(columns), _MAX_BITS_PER_NODE, *forest_args, *model_args)


@bare_kernel
def _code_nodes(
    state: np.ndarray,
    data: np.ndarray,
    start: int,
    stop: int,
    columns: np.ndarray,
    tests: np.ndarray,
    missing_right: np.ndarray,
    threshold_counts: np.ndarray,
    set_count: int,
    path: np.ndarray,
    missing_bounds: np.ndarray,
    loop_state: np.ndarray,
    tables: np.ndarray,
) -> None:
    """Code nodes in preorder.

    `path[level]` holds the column and test of the latest node at that level, the side taken, a key for that edge, and
    a hash of all edges from the root. `missing_bounds[column]` holds the highest test that sent missing values right
    and the lowest that sent them left. `loop_state` carries local variables from one call to the next.
    """
    level, next_set = loop_state[0], loop_state[1]
    for node in range(start, stop):
        side, parent_column = path[level - 1, _SIDE], path[level - 1, _COLUMN]
        sibling_column = path[level, _COLUMN] if side else -2
        edge_key, path_hash = path[level - 1, _EDGE_KEY], path[level - 1, _PATH_HASH]
        contexts = _hash_keys(
            level,
            combine_keys(level, min(sibling_column, 0)),
            combine_keys(parent_column, side),
            edge_key,
            path[level - 2, _EDGE_KEY],
            path[level - 3, _EDGE_KEY],
            path_hash,
            sibling_column,
        )
        can_split = level < len(path) - 1 and len(threshold_counts) > 0
        if not code_up_to(state, data, tables, contexts, 0, can_split, np.int64(columns[node] != LEAF)):
            columns[node] = path[level, _COLUMN] = LEAF
            while path[level - 1, _SIDE]:
                level -= 1
            if level > _ROOT_LEVEL:
                _record_edge(path, level - 1, 1)
            continue
        contexts = (0,) + contexts[1:]  # noqa: RUF005 (numba cannot unpack here)
        column = code_up_to(state, data, tables, contexts, 1, len(threshold_counts) - 1, columns[node])
        threshold_count, test = threshold_counts[column], np.int64(tests[node])
        min_test, max_test = 0, threshold_count - 1
        for ancestor in range(_ROOT_LEVEL, level):
            if path[ancestor, _COLUMN] == column:
                if path[ancestor, _SIDE]:
                    min_test = max(min_test, path[ancestor, _TEST] + 1)
                else:
                    max_test = min(max_test, path[ancestor, _TEST] - 1)
        contexts = _hash_keys(
            threshold_count,
            column,
            combine_keys(column, level),
            combine_keys(column, edge_key),
            combine_keys(column, min_test),
            combine_keys(column, max_test),
            combine_keys(column, path_hash),
            combine_keys(min_test, max_test),
        )
        is_predicted = np.int64(min_test <= test <= max_test if threshold_count else ~test == next_set)
        is_predicted = code_up_to(
            state, data, tables, contexts, 2, threshold_count == 0 or min_test <= max_test, is_predicted
        )
        if threshold_count:
            full_range = (np.int64(0), threshold_count - 1)
            feasible_range = (min_test, max_test) if is_predicted else full_range
            test = code_in_range(state, data, tables, contexts, np.int64(3), full_range, feasible_range, test)
        else:
            max_set = max(set_count - 1, 0)
            test = ~(next_set if is_predicted else code_up_to(state, data, tables, contexts, 4, max_set, ~test))
            next_set = max(next_set, -test)
        expected_side = (test <= missing_bounds[column, 0]) + 2 * (test >= missing_bounds[column, 1])
        contexts = _hash_keys(
            expected_side,
            combine_keys(expected_side, level),
            combine_keys(expected_side, threshold_count),
            combine_keys(expected_side, column),
            combine_keys(column, test),
            combine_keys(column, edge_key),
            combine_keys(test == min_test, test == max_test),
            combine_keys(expected_side, (test + 1) * 8 // (threshold_count + 1) if threshold_count else -1),
        )
        is_missing_right = code_up_to(state, data, tables, contexts, 5, 1, np.int64(missing_right[node]))
        if is_missing_right:
            missing_bounds[column, 0] = max(missing_bounds[column, 0], test)
        else:
            missing_bounds[column, 1] = min(missing_bounds[column, 1], test)
        columns[node], tests[node], missing_right[node] = column, test, is_missing_right
        path[level, _COLUMN], path[level, _TEST] = column, test
        _record_edge(path, level, 0)
        level += 1
    loop_state[0], loop_state[1] = level, next_set


@inline
def _record_edge(path: np.ndarray, level: int, side: int) -> None:
    edge_key = combine_keys(path[level, _COLUMN], 2 * path[level, _TEST] + side)
    path[level, _SIDE], path[level, _EDGE_KEY] = side, edge_key
    path[level, _PATH_HASH] = path[level - 1, _PATH_HASH] + hash_key(edge_key) * hash_key(edge_key)


@inline
def _hash_keys(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> Contexts:
    return hash_key(a), hash_key(b), hash_key(c), hash_key(d), hash_key(e), hash_key(f), hash_key(g), hash_key(h)
