import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

import bpformat as bp
from bpformat.training import statistics
from tests.query.checks.samples import SOURCES, make_table, write_dataset

CHANGES = {
    "age": lambda table: table["age"] + 25,
    "income": lambda table: table["income"] * 2,
    "rate": lambda table: np.float32(0.7),
    "balance": lambda table: np.nan,
    "region": lambda table: "east",
    "day": lambda table: table["day"] + pd.Timedelta(days=30),
}


def list_drifted(dataset, table):
    frame = dataset.measure_drift(table)
    return frame.index[frame["drifted"]].tolist()


@pytest.mark.parametrize("row_count", [1, 2, 5, 30, 200, 20_000])
def test_random_rows_have_not_drifted(dataset, row_count):
    assert [list_drifted(dataset, make_table(row_count, seed)) for seed in (1, 2, 3)] == [[], [], []]


@pytest.mark.parametrize("name", CHANGES)
def test_only_the_changed_column_has_drifted(dataset, name):
    assert list_drifted(dataset, make_table(1000, 1).assign(**{name: CHANGES[name]})) == [name]


@pytest.mark.parametrize(("source", "tolerance"), [("statistics", 0.02), ("codes", 0.1), ("exact values", 1e-9)])
def test_distances_match_those_of_the_source_table(datasets, source, tolerance):
    stored, new = make_table(3000), make_table(1000, 1).assign(income=CHANGES["income"], region="east")
    distances = datasets[source].measure_drift(new)["distance"]
    assert distances["income"] == pytest.approx(ks_2samp(stored["income"], new["income"]).statistic, abs=tolerance)
    assert distances["region"] == pytest.approx((stored["region"] != "east").mean(), abs=tolerance)


def test_rates_count_missing_extreme_and_unknown_values(datasets):
    new = make_table(1000, 1)
    new.loc[:99, "age"], new.loc[:249, "region"], new.loc[900:, "region"] = 999, "west", None
    frame = datasets["statistics"].measure_drift(new)
    assert frame.columns.tolist() == ["distance", "missing_rate", "stored_missing_rate", "out_of_range_rate", "drifted"]
    assert frame.index.tolist() == list(CHANGES)
    assert frame["missing_rate"].to_dict() == new[list(CHANGES)].isna().mean().to_dict()
    assert frame.loc["balance", "stored_missing_rate"] == make_table(3000)["balance"].isna().mean()
    assert frame.loc[["age", "rate", "region"], "out_of_range_rate"].tolist() == [0.1, 0, 0.25]


def test_result_does_not_depend_on_chunks(dataset):
    new = make_table(1000, 1)
    pd.testing.assert_frame_equal(dataset.measure_drift(iter([new[:1], new[1:]])), dataset.measure_drift(new))


def test_many_rare_categories_are_not_drift(tmp_path):
    rng = np.random.default_rng(0)
    table = make_table(6000).assign(region=[f"r{value}" for value in rng.zipf(1.2, 6000) % 3000])
    dataset = write_dataset(table[:3000], tmp_path / "a")
    assert list_drifted(dataset, table[3000:]) == []
    assert list_drifted(dataset, table[3000:].assign(region="unknown")) == ["region"]


def test_infinite_values_are_drift_only_if_they_are_new(datasets, tmp_path):
    table = make_table(2000).assign(income=lambda table: table["income"].where(table["age"] > 40, np.inf))
    assert list_drifted(write_dataset(table[:1000], tmp_path / "a"), table[1000:]) == []
    assert list_drifted(datasets["statistics"], table[1000:]) == ["income"]


def test_statistics_of_the_start_of_a_sorted_table_are_not_used(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_LEADING_CELLS", 3000)
    dataset = write_dataset(make_table(3000).sort_values("age"), tmp_path / "a", forest=datasets["statistics"].forest)
    assert list_drifted(dataset, make_table(1000, 1)) == []
    assert list_drifted(dataset, make_table(1000, 1).assign(age=20)) == ["age"]


def test_untested_columns_are_optional_and_are_checked_if_present(tmp_path):
    dataset = write_dataset(make_table(500).assign(constant=1.0, country="fi"), tmp_path / "a")
    assert dataset.measure_drift(make_table(300, 1)).index.tolist() == list(CHANGES)
    assert list_drifted(dataset, make_table(300, 1).assign(constant=2.0, country="fi")) == ["constant"]


def test_invalid_tables_are_rejected(datasets):
    with pytest.raises(bp.InputError, match="at least one row"):
        datasets["statistics"].measure_drift(make_table(0))
    with pytest.raises(bp.InputError, match="'age'"):
        datasets["statistics"].measure_drift(make_table(5).drop(columns="age"))


@pytest.mark.parametrize("source", SOURCES)
def test_append_gives_a_notice_only_for_a_large_drifted_batch(tmp_path, source):
    write_dataset(make_table(1000), tmp_path / "a", source).close()
    path, drifted = max(tmp_path.iterdir()), make_table(3000, 1).assign(age=CHANGES["age"])
    with warnings.catch_warnings(action="error", category=bp.Notice):
        for batch in make_table(100, 2), make_table(3000, 3), drifted[:99]:
            bp.append(path, batch)
    with pytest.warns(bp.Notice, match="drifted in column 'age', .* refit"):
        bp.append(path, iter([drifted[:50], drifted[50:]]))
    assert len(bp.open(path)) == 7199


def test_statistics_of_the_first_shard_do_not_represent_the_others(datasets, tmp_path):
    table = make_table(2000)
    for is_old, partition in table.groupby(table["age"] > 40):
        write_dataset(partition, tmp_path / f"{is_old}.bitpaths", forest=datasets["statistics"].forest).close()
    dataset, new = bp.open(tmp_path), make_table(1000, 1)
    assert not dataset.measure_drift(new)["drifted"].any()
    assert dataset.measure_drift(new.assign(age=20)).loc["age", "drifted"]
