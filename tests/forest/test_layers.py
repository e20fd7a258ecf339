from dataclasses import replace

import numpy as np
import pytest

from bpformat.errors import InputError
from bpformat.forest.cascade import TrainingContext
from bpformat.forest.encoder import Encoder
from bpformat.forest.layers import Layer, find_used_columns, validate_layers
from bpformat.forest.training import draw_bag_counts

RNG = np.random.default_rng(0)
FEATURE_MATRIX = RNG.normal(size=(120, 5))
LABELS = (FEATURE_MATRIX[:, 0] + RNG.normal(size=120) > 0) + 2 * (FEATURE_MATRIX[:, 1] > 1)
CONTEXT = TrainingContext(LABELS, 4, RNG.uniform(1, 3, 120), 7, 1)


@pytest.fixture(scope="module")
def layer():
    return replace(
        CONTEXT.fit_leaf_values(CONTEXT.fit_forest(FEATURE_MATRIX, 6, 3), FEATURE_MATRIX)[0], passthrough_count=2
    )


def test_leaves_are_indexed_from_the_left_in_each_tree(layer):
    forest = layer.forest
    nodes, indices = Encoder(forest).find_leaves(FEATURE_MATRIX), Layer(forest).transform(FEATURE_MATRIX)
    for tree in range(forest.tree_count):
        tree_nodes = np.arange(*forest.tree_offsets[tree : tree + 2])
        paths = np.sort(forest.path[tree_nodes[forest.is_leaf[tree_nodes]]])
        assert np.array_equal(indices[:, tree], np.searchsorted(paths, forest.path[nodes[:, tree]]))


def test_leaf_values_use_in_bag_rows_and_out_of_bag_probabilities_skip_in_bag_trees(layer):
    nodes = Encoder(layer.forest).find_leaves(FEATURE_MATRIX)
    bag_counts = np.stack([draw_bag_counts(120, seed=7, tree=tree) for tree in range(6)], 1)
    class_weights = np.einsum(
        "abt,bt,b,bc->atc", nodes[:, None] == nodes, bag_counts, CONTEXT.weights, np.eye(4)[LABELS]
    )
    probabilities = class_weights / class_weights.sum(2, keepdims=True)
    np.testing.assert_allclose(
        layer.transform(FEATURE_MATRIX), np.hstack([FEATURE_MATRIX[:, :2], probabilities.mean(1)]), atol=1e-6
    )
    expected = (
        np.ma.masked_where(np.broadcast_to(bag_counts[..., None] > 0, probabilities.shape), probabilities)
        .mean(1)
        .filled(np.nan)
    )
    assert np.isnan(expected).any()
    np.testing.assert_allclose(CONTEXT.fit_leaf_values(layer.forest, FEATURE_MATRIX)[1], expected, atol=1e-6)


def test_layer_round_trips_through_arrays(layer):
    for original in (layer, Layer(layer.forest)):
        restored = Layer.from_arrays({name: array.tobytes() for name, array in original.to_arrays().items()})
        assert np.array_equal(restored.transform(FEATURE_MATRIX), original.transform(FEATURE_MATRIX))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("passed", lambda array: array + 4),
        ("passed", lambda array: -array),
        ("depth", lambda array: array[:0]),
        ("class_count", lambda array: array - 1),
        ("classes", lambda array: array - 1),
        ("classes", lambda array: array[1:]),
        ("shares", lambda array: array * np.nan),
        ("leaf_sizes", lambda array: np.append(array, np.int32(0))),
        ("leaf_sizes", lambda array: array + np.pad(np.int32([-99, 99]), (0, len(array) - 2))),
        ("column", lambda array: array[:-1]),
    ],
)
def test_invalid_arrays_are_rejected(layer, name, corrupt):
    arrays = layer.to_arrays()
    with pytest.raises(InputError):
        Layer.from_arrays(arrays | {name: corrupt(arrays[name])})
    with pytest.raises(InputError):
        Layer.from_arrays({key: array for key, array in arrays.items() if key != name and name != "class_count"})


def test_forest_column_count_must_match_its_input(layer):
    with pytest.raises(InputError, match="expects 5 input columns, got 6"):
        validate_layers(5, [layer], layer.forest)


def test_passthrough_column_counts_as_used():
    lower_layer = Layer(CONTEXT.fit_forest(FEATURE_MATRIX * [1, 0, 0, 0, 0], 2, 1), passthrough_count=5)
    top_forest = CONTEXT.fit_forest(lower_layer.transform(FEATURE_MATRIX) * [0, 0, 0, 1, 0, 1, 1], 30, 4)
    assert find_used_columns([lower_layer], top_forest).tolist() == [0, 3]
