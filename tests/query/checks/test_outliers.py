import numpy as np
import pytest

import bpformat as bp
from tests.query.checks.samples import make_table, write_dataset


def test_scores_of_random_rows_are_uniform(dataset):
    levels = [0.1, 0.5, 0.9, 0.99]
    assert np.quantile(dataset.score_outliers(make_table(2000, 1)), levels) == pytest.approx(levels, abs=0.04)


def test_values_beyond_the_range_rank_first(dataset):
    new = make_table(2000, 1)
    new.loc[:19, "age"], new.loc[20:39, "income"], new.loc[40:59, "balance"] = 999, 5e6, -np.inf
    assert set(np.argsort(-dataset.score_outliers(new))[:65]) >= set(range(60))


def test_score_increases_with_the_excess(dataset):
    scores = dataset.score_outliers(make_table(1, 1).loc[[0] * 4].assign(age=[50, 300, 999, 9999]))
    assert (np.diff(scores) > 0).all()
    assert scores[-1] <= 1


def test_unknown_category_and_unexpected_missing_value_are_unusual(datasets):
    row = make_table(1, 1).iloc[0].to_dict()
    changes = [{}, {"balance": None}, {"region": "west"}, {"age": None}]
    scores = np.concatenate([datasets["statistics"].score_outliers(row | change) for change in changes])
    assert (scores > 0.99).tolist() == [False, False, True, True]


def test_unusual_combination_of_usual_values_is_found(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.random(1000)
    dataset = bp.compress({"x": x, "y": x + rng.normal(0, 0.01, 1000)}, tmp_path / "a")
    usual, unusual = dataset.score_outliers({"x": [0.2, 0.2], "y": [0.2, 0.8]})
    assert usual < 0.95 < 0.99 < unusual


def test_one_dimensional_array_is_one_row(tmp_path):
    dataset = bp.compress(np.random.default_rng(0).random((200, 2)), tmp_path / "a")
    assert dataset.score_outliers(np.array([0.5, 100])) == pytest.approx([1], abs=1e-4)


def test_stored_rows_are_ranked_by_the_distance_to_other_rows(tmp_path):
    dataset = write_dataset(make_table(300), tmp_path / "a")
    bits = np.unpackbits(dataset.encode(make_table(300)), axis=1)
    distances = np.sort((bits[:, None] != bits).sum(axis=2))[:, 1:11].sum(axis=1)
    np.testing.assert_allclose(dataset.score_outliers(), (distances < distances[:, None]).sum(axis=1) / 299)


def test_extreme_values_of_stored_rows_count_in_a_lossless_file(tmp_path):
    table = make_table(2000)
    table.loc[:19, "age"] *= 100
    assert set(np.argsort(-write_dataset(table, tmp_path / "a", lossless=True).score_outliers())[:25]) >= set(range(20))


def test_empty_input_and_too_few_stored_rows(tmp_path):
    dataset = write_dataset(make_table(20), tmp_path / "a")
    assert dataset.score_outliers(make_table(0)).shape == (0,)
    bp.delete(tmp_path / "a", np.arange(1, 20))
    dataset.refresh()
    assert dataset.score_outliers().tolist() == [0]
    with pytest.raises(bp.InputError, match="at least 2 stored rows, got 1"):
        dataset.score_outliers(make_table(5))
