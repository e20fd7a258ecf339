"""Sampling of binned numbers and times in their own types."""

import datetime
import io
from decimal import Decimal

import msgpack
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

from bpformat import InputError
from bpformat.container import unpack_record
from bpformat.probability.tree import ProbabilityTree

ROW_COUNT = 2000


def make_columns():
    rng = np.random.default_rng(0)
    normal, integers = rng.normal(size=ROW_COUNT), rng.integers(0, 50_000, ROW_COUNT)
    is_missing = rng.random(ROW_COUNT) < 0.1
    columns = {
        "float64": normal,
        "float32": normal.astype(np.float32),
        "cents": (normal * 100).round(2),
        "float32_tenths": (normal * 100).round(1).astype(np.float32),
        "tiny": normal * 1e-300,
        "huge": normal * 4e307,
        "heavy_tail": rng.pareto(0.5, ROW_COUNT),
        "two_clusters": normal + 1e6 * is_missing,
        "zero_inflated": np.where(rng.random(ROW_COUNT) < 0.93, 0, np.exp(normal)),
        "infinities": np.where(is_missing, np.inf, normal),
        "missing": np.where(is_missing, np.nan, normal),
        "int8": (integers % 256 - 128).astype(np.int8),
        "hundreds": integers * 100,
        "row_number": np.arange(ROW_COUNT),
        "nullable": pd.Series(integers, dtype="Int32").mask(is_missing),
        "arrow": pd.Series(integers, dtype="int64[pyarrow]").mask(is_missing),
        "large_uint64": np.uint64(2**64 - 1) - integers.astype(np.uint64),
        "any_int64": rng.integers(-(2**63), 2**63, ROW_COUNT),
        "hourly": pd.date_range("2024", periods=ROW_COUNT, freq="h"),
        "nanoseconds": pd.to_datetime(1_700_000_000 * 10**9 + integers).where(~is_missing),
        "local_days": pd.date_range("2020-01-01 09:00", periods=ROW_COUNT, freq="D", tz="Europe/Paris"),
        "zoned_minutes": pd.date_range("2024-10-26 12:00", periods=ROW_COUNT, freq="min", tz="Europe/Paris"),
        "date": [datetime.date(1950, 1, 1) + datetime.timedelta(days) for days in integers.tolist()],
        "time": [datetime.time(seconds // 3600, seconds // 60 % 60, seconds % 60) for seconds in integers.tolist()],
        "duration": pd.to_timedelta(integers, unit="s"),
    }
    return {name: pd.Series(values, name="x") for name, values in columns.items()}


COLUMNS = make_columns()


def fit_column(values, **options):
    return ProbabilityTree.fit(pd.DataFrame({"x": values}), **{"min_count": 20} | options)


def read_bounds(tree, path):
    """Return the first column's edges and bounds, as the file has them."""
    tree.save(path, overwrite=True)
    [column] = unpack_record(msgpack.unpackb(path.read_bytes())["body"])["columns"]
    dtype = column["bounds"]["field"][0].replace("timestamp", "int64").replace("duration", "int64")
    return [*column["details"], *np.frombuffer(column["bounds"]["buffers"]["data"], dtype).tolist()]


@pytest.mark.parametrize("name", COLUMNS)
def test_sample_keeps_dtype_range_and_distribution(name, tmp_path):
    values = COLUMNS[name]
    tree = fit_column(values)
    frame = tree.sample(5000, seed=0)
    sample = frame.x
    assert sample.dtype == values.dtype
    assert values.dropna().min() <= sample.dropna().min() and sample.dropna().max() <= values.dropna().max()
    assert sample.isna().mean() == pytest.approx(values.isna().mean(), abs=0.02)
    ranks = pd.factorize(pd.concat([values.dropna(), sample.dropna()]).astype(object), sort=True)[0]
    assert ks_2samp(*np.split(ranks, [values.count()]), method="asymp").statistic < 0.03
    pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(frame.to_parquet())), frame)

    tree.save(tmp_path / "t.ptree")
    loaded = ProbabilityTree.load(tmp_path / "t.ptree")
    pd.testing.assert_frame_equal(loaded.sample(7, seed=0), frame[:7], check_exact=True)
    intervals = loaded.sample(5000, seed=0, intervals=True)
    assert tree.compare(frame, intervals).one_column.x == 0


@pytest.mark.parametrize("name", COLUMNS)
def test_range_condition_bounds_the_sample_and_has_its_probability(name):
    values = COLUMNS[name].dropna()
    tree = fit_column(COLUMNS[name])
    low, high = values.sort_values().iloc[[len(values) // 3, len(values) * 96 // 100]]
    sample = tree.sample(1000, seed=0, given={"x": slice(low, high)}).x
    assert sample.between(low, high).all()
    expected = values.between(low, high).sum() / ROW_COUNT
    assert tree.probability({"x": slice(low, high)}) == pytest.approx(expected, abs=0.01)
    assert tree.sample(3, seed=0, given={"x": sample[0]}).x.tolist() == [sample.tolist()[0]] * 3


@pytest.mark.parametrize(
    ("name", "has_precision"),
    [
        ("cents", lambda sample: sample == sample.round(2)),
        ("float32_tenths", lambda sample: sample == sample.astype(float).round(1).astype(np.float32)),
        ("hundreds", lambda sample: sample % 100 == 0),
        ("hourly", lambda sample: sample == sample.dt.floor("h")),
        ("local_days", lambda sample: sample.dt.time == datetime.time(9)),
        ("duration", lambda sample: sample == sample.dt.floor("s")),
    ],
)
def test_sample_keeps_precision(name, has_precision):
    sample = fit_column(COLUMNS[name]).sample(5000, seed=0).x
    assert has_precision(sample).all() and sample.nunique() > 1500


def test_decimals_keep_their_scale():
    sample = fit_column([Decimal(cents * 5).scaleb(-2) for cents in range(ROW_COUNT)]).sample(500, seed=0).x
    assert (sample == (sample * 20).round() / 20).all() and sample.nunique() > 400


def test_frequent_value_stays_exact_and_small_tail_survives():
    values = COLUMNS["zero_inflated"]
    tree = fit_column(values)
    assert (tree.root.values[0], tree.root.counts[0]) == (0, (values == 0).sum())
    assert tree.sample(5000, seed=0).x.nunique() > 250


def test_gap_between_clusters_stays_empty():
    assert not fit_column(COLUMNS["two_clusters"]).sample(20_000, seed=0).x.between(10, 1e6 - 10).any()


@pytest.mark.parametrize("bins", [None, 7])
@pytest.mark.parametrize(
    "name",
    ["float64", "float32", "cents", "heavy_tail", "zero_inflated", "hundreds", "any_int64", "hourly", "duration"],
)
def test_file_copies_no_rare_value(name, bins, tmp_path):
    counts = COLUMNS[name].value_counts()
    rare_values = counts.index[counts < 20]
    numbers = getattr(rare_values, "asi8", rare_values).tolist()
    assert not set(read_bounds(fit_column(COLUMNS[name], bins=bins), tmp_path / "t.ptree")) & set(numbers)


@pytest.mark.parametrize("outlier_count", [1, 19])
@pytest.mark.parametrize("name", ["float64", "cents", "hundreds", "zero_inflated"])
def test_file_does_not_depend_on_outlier_values(name, outlier_count, tmp_path):
    for outlier in (123_456_789, 987_654_321_987):
        values = np.concatenate([COLUMNS[name], [outlier, -outlier] * outlier_count])
        fit_column(values).save(tmp_path / f"{outlier}.ptree")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("bins", [None, {"x": 3}])
@pytest.mark.parametrize("seed", range(25))
def test_small_columns_disclose_no_rare_value(seed, bins, tmp_path):
    rng = np.random.default_rng(seed)
    distinct_values = np.append(rng.lognormal(0, 3, rng.integers(2, 9)), [np.inf, -np.inf][: seed % 3])
    counts = rng.choice([1, 2, 4, 5, 12], len(distinct_values)) + (seed % 2 == 0)
    tree = fit_column(np.repeat(distinct_values, counts), min_count=min(5, counts.sum()), bins=bins)
    tree.save(tmp_path / "t.ptree")
    body = unpack_record(msgpack.unpackb((tmp_path / "t.ptree").read_bytes())["body"])
    sample = ProbabilityTree.load(tmp_path / "t.ptree").sample(200, seed=0, intervals=False).x
    for value in distinct_values[(counts < tree.min_count) & np.isfinite(distinct_values)]:
        assert value not in sample.tolist()
        assert not any(np.array(value, dtype).tobytes() in msgpack.packb(body) for dtype in ("<f8", ">f8"))
    assert np.isfinite(sample).all() or counts[np.isinf(distinct_values)].size


def test_batches_have_the_rows_of_sample():
    tree = ProbabilityTree.fit(pd.DataFrame({name: COLUMNS[name] for name in ("cents", "nullable")}), min_count=20)
    given = {"cents": [slice(-5, -4.5), slice(-4, 20), 30.5]}
    expected = tree.sample(140_001, seed=3, given=given)
    assert expected.equals(pd.concat(tree.batches(140_001, seed=3, given=given), ignore_index=True))


@pytest.mark.parametrize("min_count", [1, 20])
def test_explicit_bins_give_values_only_on_request(min_count):
    edges = [-128, -10.5, 0, 1000]
    tree = fit_column(COLUMNS["int8"].clip(lower=-127), bins={"x": edges}, min_count=min_count)
    assert tree.sample(5).x.dtype == pd.cut([0], edges).dtype
    sample = tree.sample(3000, seed=0, intervals=False, given={"x": pd.Interval(-10.5, 0)}).x
    assert sample.dtype == np.int8 and set(sample) == set(range(-10, 1))


def test_saved_exact_tree_has_no_bounds(tmp_path):
    fit_column(COLUMNS["cents"], bins=3, min_count=1).save(tmp_path / "t.ptree")
    with pytest.raises(InputError, match="only its bin edges"):
        ProbabilityTree.load(tmp_path / "t.ptree").sample(1, intervals=False)


@pytest.mark.parametrize("min_count", [1, 20])
@pytest.mark.parametrize("name", ["hourly", "local_days", "nanoseconds", "date", "time", "duration"])
def test_bins_take_times(name, min_count, tmp_path):
    values = COLUMNS[name]
    low, middle, high = values.dropna().sort_values().iloc[[0, 700, -1]]
    inner_values = values[values != low].dropna()
    fit_column(inner_values, bins={"x": [low, middle, high]}, min_count=min_count).save(tmp_path / "t.ptree")
    tree = ProbabilityTree.load(tmp_path / "t.ptree")
    assert tree.count({"x": middle}) == tree.count({"x": tree.root.values[1]}) == (inner_values <= middle).sum()
    sample = tree.sample(100, seed=0, intervals=False, given={"x": high}).x
    assert sample.dtype == values.dtype and (sample > middle).all()
    assert np.ptp(fit_column(inner_values, bins={"x": 4}, min_count=min_count).root.counts) <= 4
    with pytest.raises(InputError, match="outside its bins"):
        fit_column(values, bins={"x": [low, high]})
