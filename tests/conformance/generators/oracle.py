"""Trees that test a table's cells directly, and the query results that they imply. Neither reader is used."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

METRICS = ("hamming", "leaf", "ercp")


@dataclass(eq=False)
class Node:
    """A cell goes right if it is greater than `test`, or is in `test` if that is a set. A leaf has no children."""

    column: object = None
    test: object = None
    missing_right: bool = False
    children: tuple = ()
    probabilities: dict = field(default_factory=dict)
    number: int | None = None

    def list_preorder(self):
        return [self, *(node for child in self.children for node in child.list_preorder())]

    def list_leaves(self):
        return [node for node in self.list_preorder() if not node.children]

    def trace_row(self, row):
        """Return the path of `row` as a string of bits, and the nodes that it visits."""
        if not self.children:
            return "", [self]
        cell = row[self.column]
        if cell is None or cell != cell:
            side = int(self.missing_right)
        else:
            side = int(cell in self.test if isinstance(self.test, set) else cell > self.test)
        path, nodes = self.children[side].trace_row(row)
        return str(side) + path, [self, *nodes]

    def find_leaf(self, row):
        return self.trace_row(row)[1][-1]


@dataclass
class OracleForest:
    """A forest. As a layer it outputs its first `passthrough_count` inputs, followed by its features."""

    roots: list
    depth: int
    passthrough_count: int = 0
    class_count: int = 0

    def compute_paths(self, row):
        return [root.trace_row(row)[0] for root in self.roots]

    def encode_paths(self, paths):
        return "".join(path + (path[-1:] or "0") * (self.depth - len(path)) for path in paths)

    def compute_hex_code(self, row):
        bits = self.encode_paths(self.compute_paths(row))
        return (int(bits, 2) << -len(bits) % 8).to_bytes((len(bits) + 7) // 8, "big").hex()

    def compute_ercp_columns(self, row):
        columns, tree_offset = [], 0
        for root in self.roots:
            preorder = root.list_preorder()
            for node in root.trace_row(row)[1]:
                columns.append(tree_offset + (preorder.index(node) if node.number is None else node.number))
            tree_offset += len(preorder)
        return sorted(columns)

    def compute_features(self, row):
        """Return the mean class probabilities if `class_count` is set, else the leaf index in each tree."""
        leaves = [root.find_leaf(row) for root in self.roots]
        if self.class_count:
            return [
                sum(leaf.probabilities.get(class_index, 0) for leaf in leaves) / len(leaves)
                for class_index in range(self.class_count)
            ]
        return [root.list_leaves().index(leaf) for root, leaf in zip(self.roots, leaves, strict=True)]

    def transform_row(self, row):
        return dict(enumerate([*list(row.values())[: self.passthrough_count], *self.compute_features(row)]))

    def compute_distance(self, paths, other_paths, metric):
        pairs = list(zip(paths, other_paths, strict=True))
        return {
            "hamming": (int(self.encode_paths(paths), 2) ^ int(self.encode_paths(other_paths), 2)).bit_count(),
            "leaf": sum(path != other for path, other in pairs),
            "ercp": sum(len(path) + len(other) - 2 * measure_common_prefix(path, other) for path, other in pairs),
        }[metric]


def measure_common_prefix(path, other):
    return max(length for length in range(len(path) + 1) if path[:length] == other[:length])


def compute_row_weights(distances, k, weights):
    kth_distance = sorted(distances)[:k][-1]
    nearer_count, tie_count = sum(distance < kth_distance for distance in distances), distances.count(kth_distance)
    tie_weight = Fraction(min(k, len(distances)) - nearer_count, tie_count)
    row_weights = [
        1 if distance < kth_distance else tie_weight if distance == kth_distance else 0 for distance in distances
    ]
    if weights == "uniform":
        return row_weights
    if 0 in distances:
        return [distance == 0 for distance in distances]
    return [weight and Fraction(weight, distance) for weight, distance in zip(row_weights, distances, strict=True)]


def compute_vote(row_weights, labels, task, class_weight):
    """Return the prediction for one target and, for classification, the class probabilities in sorted order."""
    totals, counts = Counter(), Counter(labels)
    for weight, label in zip(row_weights, labels, strict=True):
        totals[label] += weight
    for label in totals:
        weight = Fraction(1, counts[label]) if class_weight == "balanced" else (class_weight or {}).get(label, 1)
        totals[label] *= Fraction(weight)
    if task == "regression":
        return {"prediction": float(sum(Fraction(label) * total for label, total in totals.items()) / totals.total())}
    probabilities = [float(totals[label] / totals.total()) for label in sorted(totals)]
    return {"prediction": min(totals, key=lambda label: (-totals[label], label)), "shares": probabilities}
