"""With `lossless=True`, each kind of source is restored exactly or rejected."""

import datetime
import io

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bpformat as bp

FRAME = pd.DataFrame({"x": [0.5, 1.5], "v": [1, 2]})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.bitpaths"


def compress_table(table, path, **options):
    return bp.compress(table, path, **{"lossless": True, "trees": 3, "depth": 3, "overwrite": True} | options)


def make_csv(cells):
    return io.StringIO("x,v\n" + "".join(f"{row % 3}.5,{cell}\n" for row, cell in enumerate(cells)))


@pytest.mark.parametrize("layout", ["mapped", "archive"])
@pytest.mark.parametrize(
    "cells",
    [
        [" a", "a", "b ", "?", "NA", " "],
        ["007", "12"],
        ["5%", "10%"],
        ["-1", "18446744073709551615"],
        ["0.12345678901234567", "1.5"],
        ["1.2345678901234567891234e5", "1.5"],
        ["1.5e-400", "1.5"],
        ["2024-01-01T10:00:00+02:00", "2024-01-01T10:00:00Z"],
    ],
)
def test_csv_text_is_restored_and_features_match_lossy_file(path, tmp_path, cells, layout):
    cells = cells * 4
    with (
        compress_table(make_csv(cells), path, layout=layout) as dataset,
        compress_table(make_csv(cells), tmp_path / "lossy", lossless=False) as lossy,
    ):
        assert dataset.to_arrow()["v"].to_pylist() == dataset.decode()["v"].tolist() == cells
        assert dataset.forest.fingerprint == lossy.forest.fingerprint
        np.testing.assert_array_equal(dataset.codes(), lossy.codes())
        np.testing.assert_array_equal(dataset.encode(dataset.to_pandas()), lossy.codes())


@pytest.mark.parametrize("format", ["", ".17g", ".18e"])
def test_printed_floats_remain_floats(path, format):
    values = [*np.random.default_rng(0).normal(size=50).tolist(), 2.0**-44, 5e-324]
    with compress_table(make_csv(f"{value:{format}}" for value in values), path) as dataset:
        assert dataset.to_arrow()["v"].to_pylist() == values


def test_appended_csv_text_is_restored(path):
    compress_table(make_csv(['" a "', "b", "", "-"]), path).close()
    bp.append(path, bp.read_table(make_csv(["?", "b ", "-"]), header=True, na="-"))
    with bp.open(path) as dataset:
        assert dataset.to_arrow()["v"].to_pylist() == [" a ", "b", None, "-", "?", "b ", None]


def test_space_after_every_separator_is_not_text(path):
    with compress_table(io.StringIO("x, v, w\n0.5, a, 1\n1.5,  b, 2\n2.5, , 3\n"), path) as dataset:
        assert dataset.to_arrow()["v"].to_pylist() == ["a", " b", None]


def test_arff_question_mark_is_missing(path, tmp_path):
    (source := tmp_path / "a.arff").write_text("@relation r\n@attribute x real\n@attribute v string\n@data\n1,a\n2,?\n")
    with compress_table(source, path) as dataset:
        assert dataset.to_arrow()["v"].to_pylist() == ["a", None]


def test_csv_number_that_would_be_rounded_is_rejected_as_label_and_by_append(path):
    cells = ["1.5", "0.12345678901234567891"]
    with pytest.raises(bp.InputError, match=f"'v' contains {cells[1]}"):
        compress_table(make_csv(cells), path, target="v", task="regression")
    compress_table(make_csv(["1.5", "2.5"]), path).close()
    with pytest.raises(bp.InputError, match=f"'v' contains {cells[1]}"):
        bp.append(path, make_csv(cells))


@pytest.mark.parametrize(
    ("exact", "inexact"),
    [
        ("0.30000000000000004", "9007199254740993"),
        ("1.50", "0.12345678901234567891"),
        ('"2024-01-01T10:00:00+00:00"', '"2024-01-01T10:00:00-05:00"'),
    ],
)
def test_json_value_that_would_change_is_rejected(path, tmp_path, exact, inexact):
    lines, source = [f'{{"x": 0.5, "v": {value}}}\n' for value in (exact, inexact)], tmp_path / "a.jsonl"
    source.write_text(lines[0] * 2)
    compress_table(source, path).close()
    source.write_text("".join(lines))
    with pytest.raises(bp.InputError, match="'v' cannot be stored exactly"):
        compress_table(source, path)


@pytest.mark.parametrize("wrap", [dict, lambda columns: pd.DataFrame(columns, dtype=object)], ids=["dict", "frame"])
@pytest.mark.parametrize(
    "values",
    [
        [1, "a"],
        [2**53 + 1, 0.5],
        [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)],
        [datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)],
        [pd.Timestamp(1), None],
    ],
)
def test_objects_that_would_change_are_rejected(path, wrap, values):
    with pytest.raises(bp.InputError, match="'v' cannot be stored exactly"):
        compress_table(wrap({"x": [0.5, 1.5], "v": values}), path)


@pytest.mark.parametrize("values", [["a", "b"], [True, False]])
def test_parts_of_different_types_are_rejected(path, values):
    with pytest.raises(bp.InputError, match=r"'v' cannot be stored exactly \(it has both int64 and"):
        compress_table(iter([FRAME, FRAME.assign(v=values)]), path)


def test_saved_periods_are_rejected(path, tmp_path):
    FRAME.assign(v=pd.period_range("2024", periods=2)).to_parquet(source := tmp_path / "a.parquet")
    with pytest.raises(bp.InputError, match=r"'v' cannot be stored exactly \(its type is pandas\.period"):
        compress_table(source, path)


def test_index_of_any_part_is_rejected(path, tmp_path):
    indexed = FRAME.set_axis(["a", "b"])
    indexed.to_parquet(source := tmp_path / "a.parquet")
    for table in iter([FRAME, indexed]), dd.from_pandas(indexed, 2), source:
        with pytest.raises(bp.InputError, match="reset_index"):
            compress_table(table, path)


def test_column_name_that_would_become_text_is_rejected(path):
    with pytest.raises(bp.InputError, match=r"got \('a', 'b'\)"):
        compress_table(FRAME.set_axis(pd.MultiIndex.from_product([["a"], ["b", "c"]]), axis=1), path)


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
def test_stream_retains_enum_and_types_of_null_columns(path, layout):
    schema = {"x": pl.Float64, "grade": pl.Enum(["é;", "b", "a"]), "count": pl.Int8, "day": pl.Date}
    frame = pl.DataFrame([(0.5, "a", None, None), (1.5, "é;", None, None)], schema, orient="row")
    with compress_table(frame.lazy(), path, layout=layout) as dataset:
        assert pl.DataFrame(dataset).schema == frame.schema and pl.DataFrame(dataset).equals(frame)


def test_enum_includes_appended_category(path):
    compress_table(pl.DataFrame({"x": [0.5, 1.5], "v": pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"]))}), path).close()
    bp.append(path, {"x": [2.5], "v": ["c"]})
    with bp.open(path) as dataset:
        column = pl.DataFrame(dataset)["v"]
    assert (column.dtype, column.to_list()) == (pl.Enum(["b", "a", "c"]), ["b", "a", "c"])


def test_field_metadata_survives_refit(path, tmp_path):
    table = pa.table({"x": [0.5, 1.5]}, pa.schema([pa.field("x", pa.float64(), metadata={"unit": "m"})]))
    with compress_table(table, path) as dataset, compress_table(dataset, tmp_path / "refitted") as refitted:
        assert refitted.to_arrow().equals(table, check_metadata=True)


def test_shards_restore_csv_text_and_reject_index(path, tmp_path):
    cells = [["1.5", "2.5"] * 5, ["007", " 3 "] * 5]
    sources = [tmp_path / f"{index}.csv" for index in range(2)]
    for source, part in zip(sources, cells, strict=True):
        source.write_text(make_csv(part).getvalue())
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        with compress_table(sources, path, client=client) as dataset:
            assert dataset.to_arrow()["v"].to_pylist() == cells[0] + cells[1]
        with pytest.raises(bp.InputError, match="reset_index"):
            compress_table(dd.from_pandas(FRAME.set_axis(["a", "b"]), 2), tmp_path / "indexed", client=client)
