import numpy as np
import pytest

from bpformat.forest.encoder import Encoder
from bpformat.forest.grower import GrowthOptions, grow_tree
from bpformat.forest.ranks import ColumnKind, RankMatrix
from bpformat.forest.targets import Targets


@pytest.mark.parametrize("seed", range(5))
def test_ranks_equal_those_of_numpy_unique(seed):
    rng = np.random.default_rng(seed)
    special_values = [np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 5e-324, 1.0, np.nextafter(1, 2)]
    columns = [rng.choice(special_values, 300), rng.normal(size=300), rng.integers(9, size=300) << 40, [np.nan] * 300]
    matrix = RankMatrix.from_features(np.column_stack(columns), threads=2)
    for ranks, values, column in zip(
        matrix.ranks, np.split(matrix.values, matrix.value_offsets[1:-1]), columns, strict=True
    ):
        distinct, indices = np.unique(column, return_inverse=True)
        assert np.array_equal(values, distinct[~np.isnan(distinct)])
        assert np.array_equal(ranks, np.where(np.isnan(column), 0, indices + 1))


@pytest.mark.parametrize("kind", ColumnKind)
def test_leaves_of_ranks_equal_those_of_the_assembled_forest(kind):
    rng = np.random.default_rng(0)
    feature_matrix = rng.integers(12, size=(500, 3)).astype(float)
    feature_matrix[:, 0][rng.random(500) < (0 if kind == ColumnKind.ONE_HOT else 0.2)] = np.nan
    matrix = RankMatrix.from_features(feature_matrix, 1).with_column_kind(np.ones(3, bool), kind)
    targets = Targets.from_labels(rng.normal(size=(500, 1)), "regression")
    tree = grow_tree(matrix, targets, np.ones(500), GrowthOptions(9, 2), rng)
    expected = Encoder(matrix.assemble_forest([tree], 9)).find_leaves(feature_matrix)[:, 0]
    assert np.array_equal(matrix.find_leaves(tree), expected)
