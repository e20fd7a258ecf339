"""archive.md, section 4: the forest."""

from typing import NamedTuple

from ..errors import check_rule
from ..forest import Forest, Node
from .floats import BINARY_ENCODING, decode_float, get_radix
from .streams import Model, Stream, combine_keys, compute_table_bits, hash_key


class Ancestor(NamedTuple):
    column: int
    test: int
    side: int


def read_forest(data: bytes) -> Forest:
    stream = Stream(data)
    depth, has_numbers, *counts = stream.read_words(7)
    node_count, column_count, threshold_count, set_count, member_count = counts
    padded_length = (sum(counts) - 2**22) // 64
    check_rule(1 <= depth <= 64, f"depth must be from 1 to 64, got {depth}")
    check_rule(has_numbers in (0, 1), f"has_numbers must be 0 or 1, got {has_numbers}")
    check_rule(all(0 <= count <= 2**28 for count in counts), f"a forest's counts must be from 0 to 2^28, got {counts}")
    check_rule(len(data) >= padded_length, f"the forest has {len(data)} bytes, expected at least {padded_length}")
    thresholds = read_thresholds(stream, column_count, threshold_count)
    sets = stream.read_runs(stream.read_counts(set_count, member_count), [1] * set_count)
    nodes = read_nodes(stream, node_count, depth, list(map(len, thresholds)), set_count)
    forest = Forest(depth, nodes, thresholds, sets)
    if has_numbers:
        level_order = sorted(nodes, key=lambda node: (node.tree, node.level))
        forest.assign_node_numbers(level_order, stream.read_deltas(node_count))
    stream.check_end(padded_length)
    return forest


def read_thresholds(stream: Stream, column_count: int, threshold_count: int) -> list[list[float]]:
    counts = stream.read_counts(column_count, threshold_count)
    columns = [column for column in range(column_count) if counts[column]]
    encodings = stream.read_symbols(len(columns), BINARY_ENCODING)
    runs = stream.read_runs([counts[column] for column in columns], map(get_radix, encodings))
    thresholds: list[list[float]] = [[] for _ in range(column_count)]
    for column, encoding, run in zip(columns, encodings, runs, strict=True):
        thresholds[column] = [decode_float(integer, encoding) for integer in run]
    return thresholds


def read_nodes(stream: Stream, node_count: int, depth: int, threshold_counts: list[int], set_count: int) -> list[Node]:
    model, column_count = Model(compute_table_bits(4 * node_count), 1536), len(threshold_counts)
    nodes: list[Node] = []
    next_set, rightmost, leftmost = 0, [-1] * column_count, [2**31] * column_count

    def read_subtree(ancestors: list[Ancestor], sibling: int) -> int:
        """Append a subtree to `nodes`, and return the column of its root."""
        nonlocal next_set
        check_rule(len(nodes) < node_count, "the last tree is incomplete")
        nodes.append(node := Node())

        edges = [combine_keys(column, 2 * test + side) for column, test, side in ancestors]
        path_hash, level = sum(hash_key(edge) ** 2 for edge in edges), len(ancestors) + 3
        edge1, edge2, edge3 = [*reversed(edges), 0, 0, 0][:3]
        parent = ancestors[-1] if ancestors else Ancestor(0, 0, 0)
        keys = [level, combine_keys(level, min(sibling, 0)), combine_keys(parent.column, parent.side)]
        keys += [edge1, edge2, edge3, path_hash, sibling]
        if not stream.read_bounded(model, keys, 0, level - 3 < depth and column_count > 0):
            return -1
        column = stream.read_bounded(model, [0, *keys[1:]], 1, column_count - 1)

        count = threshold_counts[column]
        same_column = [ancestor for ancestor in ancestors if ancestor.column == column]
        lower = max([0] + [ancestor.test + 1 for ancestor in same_column if ancestor.side])
        upper = min([count - 1] + [ancestor.test - 1 for ancestor in same_column if not ancestor.side])
        keys = [count, column, *(combine_keys(column, key) for key in (level, edge1, lower, upper, path_hash))]
        keys += [combine_keys(lower, upper)]
        is_predicted = stream.read_bounded(model, keys, 2, count == 0 or lower <= upper)
        if count:
            bounds = (lower, upper) if is_predicted else ()
            test = stream.read_bounded(model, keys, 3, count - 1, *bounds)
        else:
            set_index = next_set if is_predicted else stream.read_bounded(model, keys, 4, set_count - 1)
            test, next_set = -1 - set_index, max(next_set, set_index + 1)

        evidence = (test <= rightmost[column]) + 2 * (test >= leftmost[column])
        keys = [evidence, *(combine_keys(evidence, key) for key in (level, count, column))]
        keys += [combine_keys(column, test), combine_keys(column, edge1), combine_keys(test == lower, test == upper)]
        keys += [combine_keys(evidence, (test + 1) * 8 // (count + 1) if count else -1)]
        node.column, node.test, node.missing_right = column, test, stream.read_bounded(model, keys, 5, 1)
        if node.missing_right:
            rightmost[column] = max(rightmost[column], test)
        else:
            leftmost[column] = min(leftmost[column], test)

        left_column = read_subtree([*ancestors, Ancestor(column, test, 0)], -2)
        read_subtree([*ancestors, Ancestor(column, test, 1)], left_column)
        return column

    while len(nodes) < node_count:
        read_subtree([], -2)
    return nodes
