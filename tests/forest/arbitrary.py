"""Random forests of any shape, with threshold and set tests, and feature matrices that cover their edge cases."""

import numpy as np

from bpformat.forest.builder import Tree, build_forest

THRESHOLDS = [-np.inf, -1.0, 0.0, 0.5, np.inf]
NUMERIC_VALUES = [-np.inf, -2.0, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, np.inf, np.nan]
CATEGORY_COUNT = 12
COLUMN_VALUES = [
    NUMERIC_VALUES,
    [*range(CATEGORY_COUNT), np.nan],
    NUMERIC_VALUES,
    [*range(CATEGORY_COUNT), np.nan],
    NUMERIC_VALUES,
]
SET_COLUMNS = (1, 3)


def make_arbitrary_forest(rng):
    """Return a forest with randomly numbered nodes that never tests its last column."""
    return build_forest(
        [_make_random_tree(rng) for _ in range(rng.integers(1, 5))], len(COLUMN_VALUES), int(rng.integers(8, 14))
    )


def make_arbitrary_matrix(rng, row_count=100):
    return np.column_stack([rng.choice(values, row_count) for values in COLUMN_VALUES])


def _make_random_tree(rng):
    node_count = 2 * rng.integers(9) + 1
    left, right, leaves, sets = np.full(node_count, -1), np.full(node_count, -1), [0], {}
    column = rng.integers(len(COLUMN_VALUES) - 1, size=node_count)
    for children in rng.permutation(np.arange(1, node_count)).reshape(-1, 2):
        node = leaves.pop(rng.integers(len(leaves)))
        left[node], right[node] = children
        leaves.extend(children)
        if column[node] in SET_COLUMNS:
            sets[node] = tuple(np.flatnonzero(rng.random(CATEGORY_COUNT - 1) < rng.random()).tolist())
    return Tree(left, right, column, rng.choice(THRESHOLDS, node_count), rng.random(node_count) < 0.5, sets)
