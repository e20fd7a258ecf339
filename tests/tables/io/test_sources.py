"""Every kind of table source, and the metadata that its format declares."""

import datetime
import gc
import gzip
import io
import pickle
import sqlite3
import subprocess
import sys
import tempfile
import unicodedata
from contextlib import closing
from pathlib import Path

import dask.dataframe as dd
import duckdb
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from distributed import Client

import bpformat as bp
from bpformat.cli import main
from bpformat.tables.io.resolve import resolve_table

ROW_COUNT = 60


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def client():
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        yield client


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "key": np.arange(ROW_COUNT) * 3,
            "x": rng.normal(size=ROW_COUNT).round(2),
            "y": rng.choice(["no", "yes"], ROW_COUNT),
            "region": np.repeat(["east", "north/west", "south"], ROW_COUNT // 3),
        }
    )


def write_hive(frame):
    frame.to_parquet("hive", partition_cols=["region"])
    return Path("hive")


def write_parts(frame):
    Path("parts").mkdir(exist_ok=True)
    frame[:20].to_csv("parts/day2.csv", index=False)
    frame[20:].iloc[:, ::-1].to_csv("parts/day10.csv", index=False)
    for name in ("day1.csv", "day3.csv"):
        Path("parts", name).touch()
    Path("parts/_log").write_text("done")
    return "parts"


def write_stream(frame):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream("t.bin", table.schema) as writer:
        writer.write_table(table, 25)
    return "t.bin"


def write_polars_feather(frame):
    pl.from_pandas(frame).cast({"y": pl.Categorical, "region": pl.Categorical}).write_ipc("t.feather")
    return "t.feather"


def write_duckdb_hive(frame):
    duckdb.from_df(frame).write_csv("duck", partition_by=["region"])
    return "duck"


SOURCES = {
    "hive directory": write_hive,
    "hive files": lambda frame: sorted(write_hive(frame).rglob("*.parquet")),
    "hive iterator": lambda frame: iter(sorted(write_hive(frame).rglob("*.parquet"))),
    "hive glob": lambda frame: f"{write_hive(frame)}/**/*.parquet",
    "hive csv": write_duckdb_hive,
    "directory": write_parts,
    "glob": lambda frame: f"{write_parts(frame)}/*",
    "text object": lambda frame: io.StringIO(frame.to_csv(index=False)),
    "gzip object": lambda frame: io.BytesIO(gzip.compress(frame.to_csv(index=False).encode())),
    "parquet object": lambda frame: io.BytesIO(frame.to_parquet()),
    "duckdb": lambda frame: duckdb.from_df(frame),
    "batch reader": lambda frame: pa.Table.from_pandas(frame).to_reader(25),
    "dataset": lambda frame: ds.dataset(write_hive(frame), partitioning="hive"),
    "scanner": lambda frame: ds.dataset(write_hive(frame), partitioning="hive").scanner(),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
    "arrow stream": write_stream,
    "polars feather": write_polars_feather,
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_function_takes_every_source(name, frame, tmp_path, monkeypatch):
    def create_source(rows=frame):
        monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
        return SOURCES[name](rows)

    path, options = tmp_path / "t.bitpaths", {"target": "y", "id": "key", "keep": "region", "trees": 4}
    with bp.compress(create_source(), path, **options) as dataset:
        assert dataset.ids.tolist() == frame["key"].tolist()
        assert dataset.kept["region"].tolist() == frame["region"].tolist()
        assert dataset.predict(create_source()).tolist() == dataset.predict(frame).tolist()
    assert bp.append(path, create_source(frame.assign(key=frame["key"] + 1))).tolist() == (frame["key"] + 1).tolist()
    assert bp.ProbabilityTree.fit(create_source(), columns=["region"]).root.counts == [20, 20, 20]


@pytest.mark.parametrize("name", ["hive directory", "hive files", "glob", "dataset"])
def test_workers_read_partitions(name, frame, client):
    with bp.compress(SOURCES[name](frame), "shards", id="key", keep="region", trees=4, client=client):
        pass
    with bp.open("shards") as dataset:
        assert dataset.kept["region"].tolist() == frame["region"].tolist()


def test_commands_take_directories_and_protect_their_files(frame, capsys):
    assert main(["compress", f"{write_hive(frame)}/*/*", "-o", "t.bitpaths", "-t", "y", "--keep", "region"]) == 0
    assert main(["predict", "t.bitpaths", write_parts(frame), "-o", "out.csv"]) == 0
    assert len(pd.read_csv("out.csv")) == ROW_COUNT
    assert main(["predict", "t.bitpaths", "parts", "-o", "parts/day2.csv", "--overwrite"]) == 1
    assert "is an input" in capsys.readouterr().err


def test_hive_values_are_typed_without_loss():
    columns = {"year": [2023, 2024, None], "zip": ["007", "12", "12"], "day": [datetime.date(2024, 1, 2)] * 3}
    table = pa.table({"x": [1, 2, 3], **columns})
    ds.write_dataset(table, "hive", format="parquet", partitioning=list(columns), partitioning_flavor="hive")
    assert pa.Table.from_pandas(bp.read_table("hive").to_pandas()).to_pydict() == table.to_pydict()


def test_single_file_gets_only_the_partition_columns_that_pandas_declared(frame, monkeypatch):
    Path("seed=1").mkdir()
    monkeypatch.chdir("seed=1")
    path = min(write_hive(frame).rglob("*.parquet"))
    assert bp.read_table(path).names == bp.read_table("hive").names == list(frame)


@pytest.mark.parametrize("narrow_name", ["a.csv", "b.csv"])
def test_parts_with_different_columns_are_rejected(frame, narrow_name):
    Path("parts").mkdir()
    for name in ("a.csv", "b.csv"):
        frame.drop(columns=["x"] * (name == narrow_name)).to_csv(f"parts/{name}", index=False)
    with pytest.raises(bp.InputError, match=r"a\.csv has .*'x'.* but b\.csv"):
        bp.compress("parts", "t.bitpaths", target="y")


def test_libsvm_parts_may_differ_in_width():
    Path("a.svm").write_text("0 1:5\n")
    Path("b.svm").write_text("1 2:7\n")
    assert bp.read_table("*.svm").to_pandas().to_dict("list") == {"1": [5, 0], "2": [0, 7], "target": [0, 1]}


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 185, 3), pd.Index(np.arange(ROW_COUNT) ** 2)])
@pytest.mark.parametrize("format", ["parquet", "feather", "memory"])
def test_saved_index_is_an_id_but_not_a_feature(frame, index, format):
    frame = frame[["x", "y"]].set_axis(index.rename("customer"))
    source = pa.Table.from_pandas(frame) if format == "memory" else f"t.{format}"
    if format != "memory":
        getattr(frame, f"to_{format}")(source)
    assert bp.ProbabilityTree.fit(source).columns == ["x", "y"]
    with bp.compress(source, "a.bitpaths", target="y", id="customer", trees=4) as dataset:
        assert dataset.ids.tolist() == index.tolist()
    with bp.compress(source, "b.bitpaths", target="y", trees=4) as dataset:
        assert dataset.info()["features"] == 1


def test_table_is_unaffected_by_chdir(frame, monkeypatch):
    frame.to_parquet("t.parquet")
    table = bp.read_table("t.parquet")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    frame[::-1].to_parquet("t.parquet")
    assert table.to_pandas()["key"].tolist() == frame["key"].tolist()


def test_hdf5_table_is_picklable_and_leaves_no_file_open(client):
    matrix = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    with h5py.File("t.h5", "w") as file:
        file["x"] = matrix
    table = bp.read_table("t.h5")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(table)).to_pandas(), matrix)
    with bp.compress(table, "shards", trees=4, client=client) as dataset:
        assert len(dataset) == ROW_COUNT
    h5py.File("t.h5", "w").close()  # HDF5 refuses to truncate an open file.


def test_copy_of_file_object_is_deleted_with_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table = bp.read_table(io.StringIO("é,b\n1,2\n"))
    gc.collect()
    assert table.to_pandas().to_dict("list") == {"é": [1], "b": [2]}
    del table
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["t.csv", "t.data"])
@pytest.mark.parametrize("text", ["PAR1,PAR2,y\n1,2,3\n", "BZh9,b,y\n1,2,3\n", "5,3,2024-01-01 10:30\n"])
def test_csv_is_not_mistaken_for_another_format(name, text):
    Path(name).write_text(text)
    assert bp.read_table(name).to_pandas().shape == (1, 3)


def test_format_overrides_the_suffix_and_the_contents():
    Path("t.parquet").write_text("5 10:30\n6 11:45\n")
    assert bp.read_table("t.parquet", format="libsvm").names[-1] == "target"
    assert bp.read_table("t.parquet", format="csv", sep=" ").to_pandas()[0].tolist() == [5, 6]
    with pytest.raises(bp.InputError, match="format must"):
        bp.read_table("t.parquet", format="orc")


def test_sqlite_error_names_the_format(frame):
    with closing(sqlite3.connect("t.db")) as connection:
        frame.to_sql("t", connection)
    with pytest.raises(bp.InputError, match="SQLite database"):
        bp.read_table("t.db")


def test_json_lines_may_add_columns_and_widen_types_in_later_blocks():
    last_line = '{"n": 0.5, "code": "x", "day": null, "id": 18446744073709551615, "late": true}\n'
    Path("t.jsonl").write_text('{"n": 1, "code": "2024-01-01", "day": "2024-01-02", "id": 1}\n' * 6000 + last_line)
    rows = bp.read_table("t.jsonl").to_pandas()
    assert rows.iloc[0, :4].tolist() == [1, "2024-01-01", datetime.date(2024, 1, 2), 1]
    assert rows.drop(columns="day").iloc[-1].tolist() == [0.5, "x", 2**64 - 1, True]


@pytest.mark.parametrize("times", [["9999-12-31", "0001-01-01T00:00:00.000001"], ["2024-01-01T00:00:00.000000001"]])
def test_int96_timestamps_keep_their_values(times):
    values = np.array(times, "datetime64")
    pq.write_table(pa.table({"t": values}), "t.parquet", use_deprecated_int96_timestamps=True)
    np.testing.assert_array_equal(bp.read_table("t.parquet").to_pandas()["t"], values)


def test_periods_and_intervals_are_read_before_pandas_registers_their_types():
    pd.DataFrame({"p": pd.period_range("2024-01", periods=1, freq="M"), "i": pd.interval_range(0, 1)}).to_parquet("t")
    code = "import bpformat as bp; print(bp.read_table('t').to_pandas().to_numpy().tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[['2024-01', '(0, 1]']]\n"
    assert bp.read_table("t").to_pandas().to_numpy().tolist() == [["2024-01", "(0, 1]"]]


def test_hdf5_fill_values_are_missing():
    with h5py.File("t.nc", "w") as file:
        for name, dtype in {"a": "f4", "b": "i2"}.items():
            file.create_dataset(name, data=np.array([1, -999], dtype)).attrs["_FillValue"] = np.array([-999], dtype)
    rows = bp.read_table("t.nc", key=["a", "b"]).to_pandas()
    assert rows.isna().to_numpy().tolist() == [[False, False], [True, True]]


def test_matlab_matrices_are_transposed():
    matrix, labels = np.arange(8.0).reshape(4, 2), np.arange(4.0)[:, None]
    with h5py.File("t.mat", "w", userblock_size=512) as file:
        for name, array in {"X": matrix, "y": labels}.items():
            file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
    with Path("t.mat").open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")
    rows = bp.read_table("t.mat", key=["X", "y"]).to_pandas()
    assert list(rows) == [0, 1, "y"]
    np.testing.assert_array_equal(rows, np.hstack([matrix, labels]))


@pytest.mark.parametrize(("stored", "requested"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_column_names_match_in_either_unicode_form(frame, stored, requested):
    frame = frame[["x", "y"]].rename(columns={"y": unicodedata.normalize(stored, "durée")})
    with bp.compress(frame, "t.bitpaths", target=unicodedata.normalize(requested, "durée"), trees=4) as dataset:
        assert dataset.info()["targets"] == [frame.columns[1]]


@pytest.mark.parametrize("in_file", [False, True])
def test_multiindex_column_is_found_by_its_tuple(frame, in_file):
    frame = frame[["x", "y"]].set_axis(pd.MultiIndex.from_tuples([("x", "mean"), ("y", "first")]), axis=1)
    frame.to_parquet("t.parquet")
    with bp.compress("t.parquet" if in_file else frame, "t.bitpaths", target=("y", "first"), trees=4) as dataset:
        assert dataset.labels.tolist() == frame["y", "first"].tolist()


def test_repr_shows_inferred_types():
    Path("t.csv").write_text("n;price;day;zip\n1;3,5;2024-01-31;007\n")
    assert repr(bp.read_table("t.csv", categorical="zip")).splitlines() == [
        "<t.csv: 4 columns>",
        "  n      int64",
        "  price  float64",
        "  day    date",
        "  zip    text (categorical)",
    ]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "str", "object"])
def test_chunks_of_long_text_are_bounded_by_bytes(kind):
    frame = pd.DataFrame({"text": ["x" * 2**16] * 1200}, dtype=object if kind == "object" else "str")
    frame.to_parquet("t.parquet")
    source = {"parquet": "t.parquet", "arrow": pa.Table.from_pandas(frame)}.get(kind, frame)
    row_counts = [chunk.row_count for chunk in resolve_table(source).iter_chunks()]
    assert sum(row_counts) == 1200
    assert max(row_counts) <= 2**25 // 2**16


def test_estimators_take_a_list_of_files(frame):
    paths = sorted(write_hive(frame.drop(columns=["key", "y"])).rglob("*.parquet"))
    estimator = bp.BitpathsClassifier().fit(paths, frame["y"])
    assert estimator.feature_names_in_.tolist() == ["x", "region"]
    assert estimator.predict(paths).tolist() == estimator.predict(frame).tolist()


def test_evaluate_skips_the_empty_records_of_reordered_parts(frame):
    directory = Path(write_parts(frame.drop(columns="key")))
    (directory / "day10.csv").write_text((directory / "day10.csv").read_text().replace("\n", "\n,,\n", 1))
    options = {"target": "y", "trees": 4, "folds": 2}
    actual, expected = (bp.evaluate(source, **options) for source in (directory, frame.drop(columns="key")))
    assert actual.iloc[:, 0].tolist() == expected.iloc[:, 0].tolist()
