import decimal
import subprocess
import sys
from pathlib import Path

import distributed
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import bpformat as bp
from bpformat.cli import main
from bpformat.container import Snapshot
from bpformat.layouts.archive import packing, value_chunks
from bpformat.typing import LAYOUTS
from tests.api.lossless_samples import assert_identical_frames, assert_identical_tables, make_arrow_table, make_frame

SMALL_FOREST = {"trees": 6, "depth": 5}

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.bitpaths"


TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(packing, "compute_chunk_rows", lambda column_count: 64)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_arrow_table_round_trips(path, layout, seed, small_chunks):
    table = make_arrow_table(seed)
    options = [{"target": "label"}, {"target": "label", "id": "key", "keep": "price"}, {}][seed]
    with bp.compress(table, path, lossless=True, layout=layout, **options, **SMALL_FOREST) as ds:
        assert_identical_tables(ds.to_arrow(), table)
        assert np.array_equal(ds.codes(), ds.encode(table))
    bp.verify(path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_frame_round_trips(path, layout, seed):
    frame = make_frame(seed)
    with bp.compress(frame, path, target="label", lossless=True, layout=layout, **SMALL_FOREST) as ds:
        assert_identical_frames(ds.to_pandas(), frame)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_file_round_trips(tmp_path, path, table, suffix):
    source = tmp_path / f"table{suffix}"
    table = table.assign(code=[f"{index % 7:03}" for index in range(len(table))], day=table["day"].dt.date)
    table.to_csv(source, index=False) if suffix == ".csv" else table.to_parquet(source)
    with bp.compress(source, path, target="label", lossless=True, layout="archive") as ds:
        assert_identical_frames(ds.to_pandas(), table)


def test_matrix_and_separate_labels_round_trip(path):
    matrix = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    with bp.compress(matrix, path, target=matrix[:, 0] > 0, lossless=True) as ds:
        assert_identical_frames(ds.to_pandas(), pd.DataFrame(matrix).assign(target=matrix[:, 0] > 0))


def test_values_survive_conversions_and_updates(tmp_path, path):
    first, second = make_arrow_table(0), make_arrow_table(1)
    second = second.select(first.column_names)
    bp.compress(first, path, target="label", id="key", lossless=True, **SMALL_FOREST).close()
    bp.append(path, second)
    bp.delete(path, first["key"][:10])
    expected = pa.concat_tables([first[10:], second])
    for layout in ("archive", "hdf5", "mapped"):
        with bp.convert(path, path, layout=layout, overwrite=True) as ds:
            assert_identical_tables(ds.to_arrow(), expected)
    bp.compact(path)  # It erases the unused category.
    actual = bp.open(path).to_arrow()
    assert_identical_tables(actual.drop_columns("category"), expected.drop_columns("category"))
    assert actual["category"].to_pylist() == expected["category"].to_pylist()


def test_append_promotes_a_lossless_type(path):
    bp.compress({"x": np.arange(9, dtype=np.int8), "y": np.ones(9, np.float32)}, path, lossless=True).close()
    bp.append(path, {"x": [300], "y": [0.1]})
    restored = bp.open(path).to_arrow()
    assert restored.schema.types == [pa.int16(), pa.float64()]
    assert restored[9:].to_pydict() == {"x": [300], "y": [0.1]}


def test_append_rejects_a_value_that_the_source_type_cannot_hold(path):
    prices = pa.array([decimal.Decimal(index) / 4 for index in range(9)], pa.decimal128(5, 2))
    bp.compress(pa.table({"price": prices}), path, lossless=True).close()
    with pytest.raises(bp.InputError, match="'price'"):
        bp.append(path, {"price": [0.125]})
    assert len(bp.open(path)) == 9


def test_shards_restore_the_table(tmp_path):
    table = make_arrow_table(0)
    with bp.compress(table[:90], tmp_path / "1.bitpaths", target="label", lossless=True) as first:
        options = {"target": "label", "lossless": True, "forest": first.forest, "layout": "archive"}
        bp.compress(table[90:], tmp_path / "2.bitpaths", **options).close()
    assert_identical_tables(bp.open(tmp_path).to_arrow(), table)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_cluster_writes_lossless_shards(tmp_path, table, suffix):
    source = make_arrow_table(0)
    if suffix == "csv":
        source = pa.table({"x": [1] * 90 + [0.5] * 90, "text": ["a", "007"] * 90, "label": ["a", None, "b"] * 60})
    paths = [tmp_path / f"{index}.{suffix}" for index in range(2)]
    for part, path in zip([source[:90], source[90:]], paths, strict=True):
        (pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv)(part, path)
    options = {"target": "label", "lossless": True, "layout": "archive", **SMALL_FOREST}
    expected = bp.compress(paths, tmp_path / "local", **options).to_arrow()
    with distributed.Client(processes=False, n_workers=1, protocol="inproc", dashboard_address=None) as client:
        bp.compress(paths, tmp_path / "shards", client=client, **options).close()
    assert_identical_tables(bp.open(tmp_path / "shards").to_arrow(), expected)
    bp.verify(tmp_path / "shards")


def test_shards_with_different_number_types_retain_nan(tmp_path):
    first = bp.compress(pa.table({"x": pa.array(range(9), pa.int8())}), tmp_path / "1.bitpaths", lossless=True)
    second = pa.table({"x": pa.array([0.5, np.nan, None], pa.float32())})
    bp.compress(second, tmp_path / "2.bitpaths", lossless=True, forest=first.forest)
    bp.append(tmp_path, pa.table({"x": [-0.0, np.nan]}))
    expected = pa.table({"x": [*map(float, range(9)), 0.5, np.nan, None, -0.0, np.nan]})
    assert_identical_tables(bp.open(tmp_path).to_arrow(), expected)


@pytest.mark.parametrize("layout", ["mapped", "archive"])
@pytest.mark.parametrize("lossless", [True, ["size"]])
def test_decode_returns_the_exact_values(tmp_path, path, table, layout, lossless):
    with bp.compress(table, path, target="label", lossless=lossless, layout=layout) as ds:
        decoded = ds.decode()
        assert decoded.attrs["lossy"] is (lossless is not True)
        assert np.array_equal(decoded["size"], table["size"], equal_nan=True)
        assert np.array_equal(ds.encode(decoded), ds.codes())
    assert main(["decode", str(path), "-o", str(tmp_path / "decoded.parquet")]) == 0
    written = pd.read_parquet(tmp_path / "decoded.parquet")
    assert list(written) == ["id", *decoded, "label"]
    assert np.array_equal(written["size"], table["size"], equal_nan=True)


def test_compact_erases_the_category_of_deleted_rows(path):
    table = pd.DataFrame({"city": ["Oslo", "Bergen", "Tromsoe"] * 20, "label": ["a", "b", "c"] * 20})
    bp.compress(table, path, target="label", lossless=True).close()
    bp.delete(path, range(2, 60, 3))
    bp.compact(path)
    assert "Tromsoe" not in bp.open(path).forest.schema.features[0].categories
    assert bp.open(path).to_pandas()["city"].tolist() == ["Oslo", "Bergen"] * 20


def test_info_reports_which_columns_are_exact(tmp_path, path):
    table = pd.DataFrame({"x": np.arange(200) % 7, "note": [f"line {index} of text" for index in range(200)]})
    bp.compress(table, path, lossless=True).close()
    bp.convert(path, tmp_path / "lossy", lossless=False).close()
    for file, expected in (
        (path, ["feature", True, "kept", True]),
        (tmp_path / "lossy", ["feature", False, "dropped", False]),
    ):
        assert [column[key] for column in bp.open(file).info()["columns"] for key in ("role", "lossless")] == expected


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1]] * 9),
        pa.array([b"\xff"] * 9),
        pa.array([1] * 9, pa.time64("ns")),
        pd.Series([1, "1", 2.5] * 3),
        pd.Series([1, 2.5, None] * 3, dtype=object),
        pd.period_range("2024-01", periods=9, freq="M"),
        pd.interval_range(0, 9),
        np.arange(9) * 1j,
    ],
)
def test_inexact_type_is_rejected_by_name(path, column):
    table = (pa.table if isinstance(column, pa.Array) else pd.DataFrame)({"x": list(range(9)), "odd": column})
    with pytest.raises(bp.InputError, match="'odd'"):
        bp.compress(table, path, lossless=True)
    assert not path.exists()
    assert bp.compress(table, path, lossless=True, drop="odd").to_arrow().column_names == ["x"]


@pytest.mark.parametrize("index", [pd.date_range("2024", periods=9), pd.Index(range(9), name="key"), list("abcdefghi")])
def test_index_that_would_be_lost_is_rejected(path, index):
    with pytest.raises(bp.InputError, match="reset_index"):
        bp.compress(pd.DataFrame({"x": range(9)}, index), path, lossless=True)


def test_lossless_does_not_change_the_model(path, table, new_rows, mapped_path):
    with bp.compress(table, path, target="label", lossless=True) as ds, bp.open(mapped_path) as lossy:
        assert ds.forest.fingerprint == lossy.forest.fingerprint
        assert np.array_equal(ds.predict_proba(new_rows), lossy.predict_proba(new_rows))
        assert ds.kept.columns.tolist() == []


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_only_the_named_features_are_exact(path, table, layout):
    with bp.compress(table, path, target="label", lossless=["size"], layout=layout) as ds:
        assert_identical_frames(ds.to_pandas(), table[["size", "label"]])
        assert_identical_frames(ds.decode()[["size"]], table[["size"]])
        assert np.array_equal(ds.encode(ds.decode()), ds.codes())
        with pytest.raises(bp.InputError, match=r"'count'.*decode.*lossless="):
            ds.to_arrow(["count"])
        with pytest.raises(bp.InputError, match="lossless="):
            bp.compress(ds, path.with_name("refit.bitpaths"), target="label")


@pytest.mark.parametrize("layout", ["mapped", "archive"])
def test_rows_and_columns_are_selected(path, table, layout, small_chunks):
    ids, mask = [1400, 3, 700, 3], (table["count"] > 4).to_numpy()
    with bp.compress(table, path, target="label", lossless=True, layout=layout) as ds:
        assert_identical_frames(ds.to_pandas(["day", "size"], ids=ids), table.loc[ids, ["day", "size"]])
        assert_identical_frames(ds.to_pandas(where=mask, with_ids=True), table[mask].reset_index(names="id"))
        assert_identical_frames(ds.to_pandas(ids=ids, where=mask), table.loc[ids][mask[ids]])
        assert_identical_frames(ds.to_pandas(ids=[]), table[:0])
        assert pa.Table.from_batches(ds.to_batches("count")).equals(ds.to_arrow("count"))
        assert_identical_frames(ds.decode(ids).reset_index(drop=True), table.loc[ids].drop(columns="label"))
        precedents = ds.precedents(table[:5])
        assert_identical_frames(precedents[table.columns], table.loc[precedents["id"]])


def test_archive_stores_no_codes_and_decodes_only_the_requested_chunks(path, table, small_chunks, monkeypatch):
    ds = bp.compress(table, path, target="label", lossless=True, layout="archive")
    assert not any("codes" in chunk for chunk in Snapshot(path).manifest["chunks"])
    row_counts, decode_columns = [], value_chunks.decode_columns
    monkeypatch.setattr(
        value_chunks, "decode_columns", lambda *args: row_counts.append(args[2]) or decode_columns(*args)
    )
    ds.to_arrow(ids=[130, 131, 700])
    assert row_counts == [64, 64]


def test_mapped_search_reads_no_exact_column(path, table, monkeypatch):
    bp.compress(table, path, target="label", lossless=True).close()
    [segment] = Snapshot(path).manifest["segments"]
    sections, read = [], Snapshot.read
    monkeypatch.setattr(Snapshot, "read", lambda snapshot, section: sections.append(section) or read(snapshot, section))
    bp.open(path).predict(table[:5])
    assert segment["codes"] in sections
    assert not any(column["data"] in sections for column in segment["kept"])


def test_other_libraries_read_a_dataset(path, table):
    with bp.compress(table, path, target="label", lossless=True, layout="archive") as ds:
        [(mean, count)] = duckdb.sql("select avg(size), count(size) from ds").fetchall()
        assert (mean, count) == (pytest.approx(table["size"].mean()), table["size"].count())
        assert pl.DataFrame(ds).equals(pl.from_pandas(table))
        assert_identical_frames(pd.DataFrame.from_arrow(ds), table)


def test_refit_from_a_dataset_equals_compressing_the_source(tmp_path, path):
    frame = make_frame(0)
    with bp.compress(frame, path, target="label", lossless=True, layout="archive") as ds:
        refitted = bp.compress(ds, tmp_path / "refitted", target="bool", lossless=True)
        with pytest.raises(bp.InputError, match="is an input"):
            bp.compress(ds, path, target="bool", overwrite=True)
    assert np.array_equal(
        refitted.codes(), bp.compress(frame, tmp_path / "direct", target="bool", lossless=True).codes()
    )
    assert_identical_frames(refitted.to_pandas(), frame)


def test_convert_drops_the_exact_values(tmp_path, path, table):
    table = table.assign(note=[f"secret {index}" for index in range(len(table))], row=range(len(table)))
    options = {"target": "label", "keep": "row"}
    bp.compress(table, path, lossless=True, **options).close()
    lossy = bp.convert(path, tmp_path / "lossy", layout="mapped", lossless=False)
    assert lossy.to_arrow().column_names == ["label", "row"]
    assert np.array_equal(lossy.codes(), bp.compress(table, tmp_path / "direct", **options).codes())
    assert b"secret" not in (tmp_path / "lossy").read_bytes()
    assert Snapshot(tmp_path / "lossy").superblock.commit.reader_flags == 0
    assert bp.convert(path, tmp_path / "partial", lossless=["day"]).to_arrow().column_names == ["day", "label", "row"]
    with pytest.raises(bp.InputError, match="'size' is not stored exactly"):
        bp.convert(tmp_path / "lossy", tmp_path / "restored", lossless=["size"])


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
@pytest.mark.parametrize("target", ["label", "size"])
@pytest.mark.parametrize("options", [{"missing_labels": "keep"}, {"lossless": True}])
def test_unlabeled_rows_are_found_but_do_not_vote(tmp_path, path, table, new_rows, layout, target, options):
    table = table.assign(label=table["label"].mask(table.index % 3 == 0))
    is_labeled = table[target].notna().to_numpy()
    with pytest.raises(bp.InputError, match="missing_labels"):
        bp.compress(table, path, target=target)
    with bp.compress(table, path, target=target, layout=layout, **options, **SMALL_FOREST) as ds:
        labeled = bp.compress(table[is_labeled], tmp_path / "labeled", target=target, forest=ds.forest)
        assert np.array_equal(pd.isna(ds.labels), ~is_labeled)
        assert not is_labeled[ds.kneighbors(new_rows)[1]].all()
        assert is_labeled[ds.precedents(new_rows)["id"]].all()
        assert pd.Series(ds.predict(new_rows)).tolist() == pytest.approx(labeled.predict(new_rows).tolist())
    bp.verify(path)


def test_append_keeps_unlabeled_rows_on_request(path, table, new_rows):
    expected = bp.compress(table, path, target="label", class_weight="balanced").predict_proba(new_rows)
    with pytest.raises(bp.InputError, match="missing_labels"):
        bp.append(path, new_rows.assign(label=None))
    bp.append(path, new_rows.assign(label=None), missing_labels="keep")
    with bp.open(path) as ds:
        assert len(ds) == len(table) + len(new_rows)
        assert ds.predict_proba(new_rows) == pytest.approx(expected)
    bp.compact(path)
    bp.verify(path)


def test_command_line_restores_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(make_arrow_table(0), "source.parquet")
    assert main(["compress", "source.parquet", "-t", "label", "--layout", "archive", "-o", "file", "--lossless"]) == 0
    assert main(["export", "file", "-o", "restored.parquet"]) == 0
    assert_identical_tables(pq.read_table("restored.parquet"), pq.read_table("source.parquet"))
    assert main(["export", "file", "-o", "restored.feather"]) == 0
    assert_identical_tables(pa.ipc.open_file("restored.feather").read_all(), pq.read_table("source.parquet"))
    subprocess.run([sys.executable, TOOLS / "bitpaths_to_parquet.py", "file", "tool.parquet"], check=True)
    assert_identical_tables(pq.read_table("tool.parquet"), pq.read_table("source.parquet"))
    assert main(["export", "file", "--columns", "key,price", "--where", "price>=5000", "-o", "selected.csv"]) == 0
    source = pq.read_table("source.parquet").to_pandas()
    assert pd.read_csv("selected.csv")["key"].tolist() == source["key"][source["price"].astype(float) >= 5000].tolist()
    assert main(["convert", "file", "lossy", "--no-lossless"]) == 0
    assert bp.open("lossy").to_arrow().column_names == ["label"]
