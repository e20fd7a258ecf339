"""Extreme values of dates, of small files, and of features without statistics."""

import numpy as np
import pandas as pd
import pytest

from tests.query.checks.samples import SOURCES, make_table, write_dataset


def make_dated_table(row_count, seed=0):
    table = make_table(row_count, seed)
    return table.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(table.pop("age") * 10, "D"))


@pytest.mark.parametrize("source", SOURCES)
def test_distant_date_is_extreme_and_a_later_date_is_not(source, tmp_path):
    dataset = write_dataset(make_dated_table(1000), tmp_path / "a", source)
    rows = make_dated_table(100, 1)
    for day, is_extreme in {"1900-01-01": True, "2100-01-01": True, "2022-06-01": False}.items():
        assert (np.median(dataset.score_outliers(rows.assign(day=day))) > 0.99) == is_extreme


def test_dates_have_an_out_of_range_rate(datasets):
    rows = make_table(100, 1)
    rows.loc[:29, "day"] += pd.Timedelta(days=30)
    assert datasets["statistics"].measure_drift(rows).loc["day", "out_of_range_rate"] == pytest.approx(0.3)


def test_ordinary_rows_have_ordinary_scores_in_a_small_file(tmp_path):
    rows = make_table(100, 99).drop(columns=["region", "balance"])
    datasets = [write_dataset(make_table(12, seed)[rows.columns], tmp_path / str(seed)) for seed in range(4)]
    assert np.median([dataset.score_outliers(rows) for dataset in datasets]) < 0.65
    assert min(dataset.score_outliers(rows.assign(age=9999)).min() for dataset in datasets) > 0.99


def test_indicators_and_negative_values_are_extreme_without_statistics(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"flag": rng.integers(0, 2, 2000), "angle": rng.uniform(-3, 3, 2000)})
    table = table.assign(distance=rng.uniform(0, 5000, 2000), label=table["angle"] + table["flag"])
    table["label"] = table["label"].clip(-1) + table["distance"] / 2500
    table.loc[::3, "angle"] = -999
    dataset = write_dataset(table[:1000], tmp_path / "a", "codes")
    rows = table[1000:].reset_index(drop=True)
    rows.loc[:9, "flag"], rows.loc[10:19, "angle"] = 100, -5000
    assert set(np.argsort(-dataset.score_outliers(rows))[:25]) >= set(range(20))
