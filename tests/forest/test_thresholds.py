import numpy as np
import pytest

from bpformat.forest.thresholds import choose_thresholds


def choose_adjacent_thresholds(values):
    ranks = np.arange(len(values), dtype=np.int32)
    return choose_thresholds(np.asarray(values, float), np.array([0, len(values)]), ranks[:-1], ranks[1:])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.0, 1, 2, 1000], [0.5, 1.5, 500.5]),
        ([-1.0, 1], [0.5]),
        ([20180131.0, 20180132], [20180131.5]),
        ([0.6, 0.7, 0.8], [0.65, 0.75]),
        (np.array([0.6, 0.7, 0.8], np.float32), [0.65, 0.75]),
        ([0.123456789, 0.87654321], [0.5]),
        ([0, 1e-7], [5e-8]),
        ([-np.inf, np.inf], [0.5]),
    ],
)
def test_thresholds_are_short_decimals_off_the_value_grid(values, expected):
    assert choose_adjacent_thresholds(values).tolist() == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(5))
def test_thresholds_lie_strictly_between_non_adjacent_floats(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(1 << 64, size=500, dtype=np.uint64).view(np.float64)
    values = values[~np.isnan(values)]
    successors = np.nextafter(values[:100], np.inf)
    extremes = [np.inf, -np.inf, 0, 5e-324, np.finfo(float).max, np.finfo(float).min]
    values = np.unique(
        np.concatenate([values, successors, np.nextafter(successors[:50], np.inf), extremes, values[100:200] / 2])
    )
    low, thresholds, high = values[:-1], choose_adjacent_thresholds(values), values[1:]
    assert ((low <= thresholds) & (thresholds < high)).all()
    with np.errstate(over="ignore"):
        assert (low < thresholds)[np.nextafter(low, np.inf) < high].all()


@pytest.mark.parametrize("decimals", [0, 2, 6, 12])
@pytest.mark.parametrize("scale", [1, 1e4, 1e8])
def test_cast_to_float32_does_not_change_the_side_of_a_value(decimals, scale):
    values = np.unique((scale * (1 + np.random.default_rng(0).random(3000) / 1000)).round(decimals))
    rounded, thresholds = values.astype(np.float32).astype(np.float64), choose_adjacent_thresholds(values)
    is_separable = np.maximum(values, rounded)[:-1] < np.minimum(values, rounded)[1:]
    assert ((rounded[:-1] <= thresholds) & (thresholds < rounded[1:]))[is_separable].all()


def test_thresholds_lie_in_their_gaps_and_overlapping_gaps_reuse_them():
    rng = np.random.default_rng(0)
    values = np.unique(rng.normal(size=1000))
    max_left_rank = rng.integers(900, size=2000, dtype=np.int32)
    min_right_rank = max_left_rank + rng.integers(20, 100, size=2000, dtype=np.int32)
    thresholds = choose_thresholds(values, np.array([0, len(values)]), max_left_rank, min_right_rank)
    assert ((values[max_left_rank] < thresholds) & (thresholds < values[min_right_rank])).all()
    assert len(np.unique(thresholds)) < 100
