"""Columns, categories and values arrive intact, and pandas objects are not matched to the wrong rows."""

import datetime
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz

import bpformat as bp


@pytest.fixture
def frame():
    values = np.random.default_rng(0).normal(size=(120, 2))
    return pd.DataFrame({"a": values[:, 0], "b": values[:, 1], "y": np.where(values[:, 0] > 0, "p", "n")})


@pytest.fixture
def compress(tmp_path):
    return lambda table, target="y", **options: bp.compress(
        table, tmp_path / "t.bitpaths", target=target, trees=4, overwrite=True, **options
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [("id", np.arange(120.0)), ("counter", np.arange(1, 121)), ("CustomerID", 9000 + np.arange(120) * 7 % 120)],
)
def test_row_numbers_are_excluded(frame, compress, name, values):
    with pytest.warns(bp.Notice, match=f"row index: '{name}'"):
        assert compress(frame.assign(**{name: values})).forest.schema.names == ["a", "b"]


def test_sorted_quantities_and_repeated_ids_are_features(frame, compress):
    dataset = compress(frame.assign(year=np.arange(1900, 2020), shop_id=np.arange(120) // 3))
    assert dataset.forest.schema.names == ["a", "b", "year", "shop_id"]


def test_saved_index_is_not_a_feature_but_can_be_the_id(frame, compress, tmp_path):
    frame.set_index(pd.Index(np.arange(120) * 77 % 120 * 50, name="code")).to_parquet(path := tmp_path / "t.parquet")
    assert compress(path).forest.schema.names == ["a", "b"]
    assert list(compress(path, id="code").ids[:2]) == [0, 3850]


def test_repeated_categories_outside_the_sample_are_stored(compress):
    shops = [f"shop {index}" for index in range(49_500)] * 2 + [f"once {index}" for index in range(1000)]
    table = pd.DataFrame({"shop": shops, "y": np.random.default_rng(0).integers(0, 2, len(shops))})
    with pytest.warns(bp.Notice, match="1% of rows in column 'shop'"):
        [feature] = compress(table).forest.schema.features
    assert set(feature.categories) == set(shops[:49_500])


def test_reordered_target_is_refused(frame, compress, tmp_path):
    features, labels = frame[["a", "b"]].sort_values("a"), frame["y"]
    compress(frame)
    for call in (
        lambda: compress(features, labels),
        lambda: compress(features, labels.to_frame()),
        lambda: bp.append(tmp_path / "t.bitpaths", features, target=labels),
        lambda: bp.evaluate(features, target=labels),
        lambda: bp.evaluate(frame.sort_values("a"), target="y", groups=pd.Series(np.arange(120) % 10)),
        lambda: bp.BitpathsClassifier().fit(features, labels),
    ):
        with pytest.raises(bp.InputError, match="another order"):
            call()


def test_multiindex_target_is_one_name(frame, compress):
    frame.columns = pd.MultiIndex.from_tuples([("x", "a"), ("x", "b"), ("y", "first")])
    assert list(compress(frame, ("y", "first"), keep=("x", "b")).classes) == ["n", "p"]


def test_extension_types_keep_their_meaning(frame, compress):
    ids = [uuid.UUID(int=index) for index in range(120)]
    table = pa.table(frame).append_column("key", pa.array([value.bytes for value in ids], pa.uuid()))
    table = table.append_column("flag", pa.array([0, 2] * 60, pa.int8()).cast(pa.bool8()))
    table = table.append_column("month", pa.array(pd.period_range("2024-01", periods=120, freq="M").array))
    dataset = compress(table, id="key", keep=["flag", "month"])
    assert list(dataset.ids) == list(map(str, ids))
    assert dataset.kept.iloc[1].tolist() == [True, "2024-02"]
    assert list(compress(frame.assign(key=ids), id="key").ids) == list(map(str, ids))


def test_two_unicode_forms_are_one_class(frame, compress, tmp_path):
    composed, decomposed = "dur\u00e9e", "dure\u0301e"
    assert list(compress(frame.assign(y=[decomposed, composed, "b"] * 40)).classes) == ["b", decomposed]
    bp.append(tmp_path / "t.bitpaths", frame.assign(y=composed))
    assert list(bp.open(tmp_path / "t.bitpaths").classes) == ["b", decomposed]


def test_masked_labels_are_refused(frame):
    with pytest.raises(bp.InputError, match="masked"):
        bp.BitpathsClassifier().fit(frame[["a"]], np.ma.masked_equal(np.arange(120) % 3, 2))


@pytest.mark.parametrize("dtype", [None, object, "category"])
@pytest.mark.parametrize(
    "zone",
    [
        tz.tzoffset("BRST", -7200),
        tz.tzoffset("EST", 36000),
        tz.tzoffset(None, 3600),
        tz.gettz("Europe/Paris"),
        zoneinfo.ZoneInfo("Asia/Tokyo"),
        datetime.timezone(datetime.timedelta(hours=3), "MSK"),
    ],
)
def test_time_zone_objects_round_trip(frame, compress, tmp_path, zone, dtype):
    times = pd.Series(pd.date_range("2024-01-01", periods=120, freq="2D", tz=zone), dtype=dtype)
    compress(frame.assign(key=times, kept=times, feature=times), id="key", keep="kept")
    assert [time.isoformat() for time in bp.open(tmp_path / "t.bitpaths").kept["kept"]] == [
        time.isoformat() for time in times
    ]
