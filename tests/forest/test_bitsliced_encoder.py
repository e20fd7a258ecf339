import numpy as np
import pytest

from bpformat.forest.bitsliced_encoder import BLOCK_ROWS, BitslicedEncoder
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.encoder import Encoder

BETWEEN_FLOAT32S = [np.nextafter(1 + 2.0**-24, 0), 1 + 2.0**-24, -1 - 2.0**-23 - 2.0**-25]
THRESHOLDS = {
    "arbitrary": [-np.inf, -1e300, -1.0, -1e-60, 0.0, 0.1, 0.7, 1e39, np.inf, *BETWEEN_FLOAT32S],
    "float32_safe": [1 + 2.0**-24, 2 + 2.0**-23, np.inf],
}


def make_random_forest(rng, thresholds, column_count):
    trees = []
    for _ in range(rng.integers(1, 12)):
        node_count = 2 * rng.integers(4, 10) + 1
        left, right, leaves = np.full(node_count, -1), np.full(node_count, -1), [0]
        for children in np.arange(1, node_count).reshape(-1, 2):
            node = leaves.pop(rng.choice([-1, -1, 0]))
            left[node], right[node] = children
            leaves.extend(rng.permutation(children))
        column = rng.integers(column_count, size=node_count)
        trees.append(Tree(left, right, column, rng.choice(thresholds, node_count), rng.random(node_count) < 0.5))
    return build_forest(trees, column_count + 1, int(rng.integers(9, 12)))


def encode_naively(forest, feature_matrix):
    bits = np.zeros((len(feature_matrix), forest.tree_count, forest.depth), bool)
    for tree, root in enumerate(forest.tree_offsets[:-1]):
        node, goes_right = np.full(len(feature_matrix), root), np.zeros(len(feature_matrix), bool)
        for level in range(forest.depth):
            active_rows = np.flatnonzero(~forest.is_leaf[node])
            splits = node[active_rows]
            value = feature_matrix[active_rows, forest.column[splits]].astype(np.float64)
            threshold = forest.thresholds[forest.threshold_offsets[forest.column[splits]] + forest.test[splits]]
            goes_right[active_rows] = np.where(np.isnan(value), forest.missing_right[splits], value > threshold)
            node[active_rows] = np.where(goes_right[active_rows], forest.right[splits], splits + 1)
            bits[:, tree, level] = goes_right
    return np.packbits(bits.reshape(len(feature_matrix), -1), axis=1)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("case", THRESHOLDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_codes_match_naive_traversal(seed, case, dtype, monkeypatch):
    monkeypatch.setattr("bpformat.forest.encoder._MAX_INITIAL_STEPS", 0)
    rng = np.random.default_rng(seed)
    forest, thresholds = make_random_forest(rng, THRESHOLDS[case], 3), np.array(THRESHOLDS[case])
    neighbors = [*np.nextafter(thresholds, np.inf), *np.nextafter(thresholds, -np.inf)]
    values = [*thresholds, *neighbors, np.nan, -np.nan, -0.0, 1.5, 3.0]
    with np.errstate(over="ignore"):
        feature_matrix = rng.choice(values, (BLOCK_ROWS + 397 * seed, 4)).astype(dtype, order="CF"[seed % 2])
    encoder = BitslicedEncoder.from_forest(forest, feature_matrix.dtype)
    assert encoder.bounds.dtype == (np.float32 if case == "float32_safe" else dtype)
    expected = encode_naively(forest, feature_matrix)
    assert np.array_equal(Encoder(forest).encode(feature_matrix), expected)
    assert np.array_equal(Encoder(forest).encode(feature_matrix[:100]), expected[:100])
