import numpy as np
import pytest

from bpformat.forest.bounds import compute_bounds
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.encoder import Encoder
from tests.forest.arbitrary import CATEGORY_COUNT, COLUMN_VALUES, make_arbitrary_forest, make_arbitrary_matrix


def build_stumps(*thresholds):
    children = np.array([1, -1, -1]), np.array([2, -1, -1])
    return build_forest(
        [Tree(*children, np.zeros(3, int), np.full(3, threshold), np.zeros(3)) for threshold in thresholds], 1
    )


@pytest.mark.parametrize("seed", range(40))
def test_bounds_allow_exactly_the_values_that_preserve_the_code(seed):
    rng = np.random.default_rng(seed)
    forest, feature_matrix = make_arbitrary_forest(rng), make_arbitrary_matrix(rng)
    encoder = Encoder(forest)
    codes = encoder.encode(feature_matrix)
    bounds = compute_bounds(forest, codes)
    assert bounds.is_possible.all()
    for column, values in enumerate(COLUMN_VALUES):
        variants = [np.where(np.arange(len(COLUMN_VALUES)) == column, value, feature_matrix) for value in values]
        has_same_code = np.column_stack([(encoder.encode(variant) == codes).all(axis=1) for variant in variants])
        assert np.array_equal(bounds.may_be_missing[:, column], has_same_code[:, -1])
        assert np.array_equal(bounds.must_be_missing[:, column], ~has_same_code[:, :-1].any(axis=1))
        if len(values) == CATEGORY_COUNT + 1:
            assert np.array_equal(bounds.get_allowed_categories(column, CATEGORY_COUNT), has_same_code[:, :-1])
        else:
            finite = np.array(values[1:-1])
            is_within_bounds = (bounds.low[:, column, None] < finite) & (finite <= bounds.high[:, column, None])
            assert np.array_equal(is_within_bounds, has_same_code[:, 1:-1])


@pytest.mark.parametrize("seed", range(40))
def test_representative_values_encode_to_the_same_code(seed):
    rng = np.random.default_rng(seed)
    forest = make_arbitrary_forest(rng)
    codes = Encoder(forest).encode(make_arbitrary_matrix(rng))
    bounds = compute_bounds(forest, codes)
    representative_values = bounds.high.copy()
    for column in bounds.set_categories:
        representative_values[:, column] = bounds.get_allowed_categories(column, CATEGORY_COUNT).argmax(axis=1)
    representative_values[~bounds.tested | bounds.must_be_missing] = np.nan
    assert np.array_equal(Encoder(forest).encode(representative_values), codes)
    assert not bounds.tested[:, -1].any()


def test_contradictory_paths_are_impossible():
    codes = np.packbits([[0, 0], [0, 1], [1, 0], [1, 1]], axis=1)
    assert compute_bounds(build_stumps(1.0, 2.0), codes).is_possible.tolist() == [True, False, True, True]


def test_empty_codes_give_empty_bounds():
    assert compute_bounds(build_stumps(1.0), np.zeros((0, 1), np.uint8)).low.shape == (0, 1)
