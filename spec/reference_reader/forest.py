"""mapped.md and stacked.md: a forest, its codes and their distances, and the layers below it.

A code is represented as a string of bits, such as "011000": the concatenated paths, without padding bits.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from .errors import check_rule
from .values import is_strictly_increasing, split_by_offsets, unpack_array


@dataclass
class Node:
    column: int = -1
    test: int = 0
    missing_right: int = 0
    number: int | None = None
    # The remaining fields are derived from the order of the nodes.
    tree: int = 0
    level: int = 0
    right_child: int = 0


class Forest:
    def __init__(self, depth: int, nodes: list[Node], thresholds: list[list[float]], sets: list[list[int]]) -> None:
        self.depth, self.nodes, self.thresholds, self.sets = depth, nodes, thresholds, sets
        self.column_count = len(thresholds)
        self.roots: list[int] = []
        check_rule(1 <= depth <= 64, f"depth must be from 1 to 64, got {depth}")
        for values in thresholds:
            is_valid = is_strictly_increasing(values) and not any(map(math.isnan, values))
            check_rule(is_valid, "thresholds must be strictly increasing and not NaN")
        for members in sets:
            check_rule(is_strictly_increasing([-1, *members]), "set members must be non-negative and increasing")
        end = 0
        while end < len(nodes):
            self.roots.append(end)
            end = self.link_subtree(end, 0)
        check_rule(1 <= len(self.roots) <= 65_536, f"a forest must have 1 to 65,536 trees, got {len(self.roots)}")

    def link_subtree(self, index: int, level: int) -> int:
        """Validate the subtree at node `index`, set its derived fields, and return the index that follows it."""
        check_rule(index < len(self.nodes), "the last tree is incomplete")
        check_rule(level <= self.depth, f"a tree is deeper than the forest's depth, {self.depth}")
        node = self.nodes[index]
        node.tree, node.level = len(self.roots) - 1, level
        if node.column == -1:
            check_rule(node.test == node.missing_right == 0, "test and missing_right must be 0 at a leaf")
            return index + 1
        check_rule(0 <= node.column < self.column_count, f"split column {node.column} is out of range")
        check_rule(node.missing_right in (0, 1), f"missing_right must be 0 or 1, got {node.missing_right}")
        valid_tests = range(len(self.thresholds[node.column])) or range(-len(self.sets), 0)
        check_rule(node.test in valid_tests, f"test {node.test} references neither a threshold nor a set")
        node.right_child = self.link_subtree(index + 1, level + 1)
        return self.link_subtree(node.right_child, level + 1)

    def assign_node_numbers(self, nodes: list[Node], node_numbers: list[int]) -> None:
        """Set `number` on `nodes`, which are ordered by tree, and in any order within a tree."""
        for node, number in zip(nodes, node_numbers, strict=True):
            node.number = number
        for tree in split_by_offsets(node_numbers, [*self.roots, len(node_numbers)]):
            check_rule(sorted(tree) == list(range(len(tree))), "a tree's node numbers must be a permutation")

    def evaluate_split(self, node: Node, features: list[float]) -> bool:
        """Return whether a row with these feature values goes right."""
        value = features[node.column]
        if math.isnan(value):
            return bool(node.missing_right)
        return value > self.thresholds[node.column][node.test] if node.test >= 0 else value in self.sets[-1 - node.test]

    def traverse_tree(self, root: int, choose_branch: Callable[[Node], bool]) -> tuple[int, str]:
        """Return the index of the leaf reached and the unpadded path. `choose_branch` returns True to go right."""
        index, path = root, ""
        while (node := self.nodes[index]).column >= 0:
            is_right = choose_branch(node)
            index = node.right_child if is_right else index + 1
            path += "1" if is_right else "0"
        return index, path

    def traverse_trees(self, features: list[float]) -> list[tuple[int, str]]:
        return [self.traverse_tree(root, lambda node: self.evaluate_split(node, features)) for root in self.roots]

    def encode_paths(self, paths: list[str]) -> str:
        return "".join(path.ljust(self.depth, path[-1:] or "0") for path in paths)

    def decode_paths(self, code: str) -> list[str]:
        return [path for _, path in self.follow_code(code)]

    def follow_code(self, code: str) -> list[tuple[int, str]]:
        """Return the leaf and the unpadded path in each tree."""
        padded_paths = split_by_offsets(code, list(range(0, len(code) + 1, self.depth)))
        return [
            self.traverse_tree(root, lambda node, path=path: path[node.level] == "1")
            for root, path in zip(self.roots, padded_paths, strict=True)
        ]

    def compute_distance(self, code: str, other_code: str, metric: str) -> int:
        if metric == "hamming":
            return sum(bit != other for bit, other in zip(code, other_code, strict=True))
        path_pairs = list(zip(self.decode_paths(code), self.decode_paths(other_code), strict=True))
        if metric == "leaf":
            return sum(path != other for path, other in path_pairs)
        if metric == "ercp":
            return sum(len(collect_prefixes(path) ^ collect_prefixes(other)) for path, other in path_pairs)
        raise ValueError(f"metric must be 'hamming', 'leaf' or 'ercp', got {metric!r}")


def collect_prefixes(path: str) -> set[str]:
    """Return every prefix of `path`. Each identifies one node on the path."""
    return {path[:level] for level in range(len(path) + 1)}


class Layer:
    def __init__(self, forest: Forest, extras: dict[str, bytes]) -> None:
        self.forest, self.class_count = forest, 0
        [self.passthrough_count] = unpack_array(extras["passed"], "int64")
        check_rule(0 <= self.passthrough_count <= forest.column_count, "`passed` must be from 0 to the column count")
        if "class_count" in extras:
            [self.class_count] = unpack_array(extras["class_count"], "int64")
            check_rule(1 <= self.class_count <= 2**20, f"class_count must be from 1 to 2^20, got {self.class_count}")
            classes, probabilities = unpack_array(extras["classes"], "int32"), unpack_array(extras["shares"], "float32")
            check_rule(all(0 <= index < self.class_count for index in classes), "a leaf's class is out of range")
            check_rule(all(0 <= value <= 1 for value in probabilities), "a leaf's probability is out of range")
            entries = list(zip(classes, probabilities, strict=True))
            offsets = [0, *itertools.accumulate(unpack_array(extras["leaf_sizes"], "int32"))]
            leaves = [index for index, node in enumerate(forest.nodes) if node.column < 0]
            self.leaf_entries = dict(zip(leaves, split_by_offsets(entries, offsets), strict=True))
        self.output_count = self.passthrough_count + (self.class_count or len(forest.roots))

    def transform(self, features: list[float]) -> list[float]:
        forest, passthrough = self.forest, features[: self.passthrough_count]
        leaves = [leaf for leaf, _ in forest.traverse_trees(features)]
        if not self.class_count:
            leaf_indices = [
                sum(node.column < 0 for node in forest.nodes[root:leaf])
                for root, leaf in zip(forest.roots, leaves, strict=True)
            ]
            return passthrough + leaf_indices
        totals = [0.0] * self.class_count
        for leaf in leaves:
            for class_index, probability in self.leaf_entries[leaf]:
                totals[class_index] += probability
        return passthrough + [total / len(leaves) for total in totals]
