import bz2
import datetime
import gzip
import io
import lzma
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from bpformat.errors import InputError, Notice
from bpformat.tables.inference.columns import read_typed_columns
from bpformat.tables.inference.profile import profile_table
from bpformat.tables.io import text
from bpformat.tables.read import read_table

CLEAN_CSV = "city,price,day\nOslo,1200.5,2024-01-31\nNone,,2024-02-01\nOslo,0.25,2024-12-05\n"
DAYS = [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), datetime.date(2024, 12, 5)]
EXPECTED = {"city": ["Oslo", "None", "Oslo"], "price": [1200.5, None, 0.25], "day": DAYS}


@pytest.fixture
def write_file(tmp_path):
    def write(contents, name="t.data"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return write


def read_cells(path, **options):
    return {
        field.name: array.to_pylist()
        for field, array in zip(*read_typed_columns(read_table(path, **options)), strict=True)
    }


def convert_query(training_path, query_path):
    with profile_table(training_path) as profile:
        return np.concatenate(list(profile.schema.iter_matrices(query_path)))


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r").rstrip(),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN_CSV.replace("1200.5", '"$1,200.50"'),
        "sep=|\n" + CLEAN_CSV.replace(",", "|"),
        "Prices, by city\n\nExported today\n" + CLEAN_CSV,
        "Prices,,\n,,\n" + CLEAN_CSV + ",,\n  \n\n",
        "# a comment\n" + CLEAN_CSV + "# another\n",
        CLEAN_CSV.replace(",", " , ").replace("Oslo", '"Oslo"'),
        CLEAN_CSV.replace(",,", ",?,").replace(",", "   "),
        CLEAN_CSV.replace(",,", ",n/a,").replace("\nNone", "\ncity,price,day\nNone"),
        CLEAN_CSV.replace("2024-01-31", "31.01.2024")
        .replace("2024-02-01", "1.2.2024")
        .replace("2024-12-05", "05.12.2024"),
        CLEAN_CSV.replace("2024-01-31", "1/31/24").replace("2024-02-01", "2/1/24").replace("2024-12-05", "12/5/24"),
        gzip.compress(CLEAN_CSV.encode(), mtime=0),
        bz2.compress(CLEAN_CSV.encode()),
        lzma.compress(CLEAN_CSV.encode()),
        pa.compress(CLEAN_CSV.encode(), "zstd", asbytes=True),
    ],
    ids=range(20),
)
def test_file_variants_are_read_like_a_clean_csv(write_file, contents):
    clean_path, path = write_file(CLEAN_CSV, "clean.csv"), write_file(contents)
    assert read_cells(path) == EXPECTED
    np.testing.assert_array_equal(convert_query(clean_path, path), convert_query(clean_path, clean_path))


@pytest.mark.parametrize(
    ("contents", "message", "options", "value"),
    [
        ("a,b\n01/02/2024,1\n", "date_format=", {"date_format": "%d/%m/%Y"}, DAYS[1]),
        ("a;b\n1,234;1\n", "decimal=", {"decimal": ","}, 1.234),
        ("a,b\nZürich,1\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, "Zürich"),
        ("a,b\nZürich,1\n".encode("utf-16"), "encoding=", {"encoding": "utf-16"}, "Zürich"),
    ],
)
def test_ambiguity_error_names_the_resolving_option(write_file, contents, message, options, value):
    with pytest.raises(InputError, match=message):
        read_cells(write_file(contents))
    assert read_cells(write_file(contents), **options)["a"] == [value]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "empty"),
        ("a,b\n", "empty"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "'4,5' has 2"),
        ("a,b\n1,2\n4,5,6\n6,7\n", "'4,5,6' has 3"),
        ('a,b\n1,x\n2,"y\n3,z\n', "never closed"),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12], "cannot be read"),
        (b"PAR1\x15 and no more", "cannot be read"),
        (b"PK\x03\x04 and no more", "cannot be read"),
        (b"\x89HDF\r\n\x1a\n and no more", "cannot be read"),
        ("@relation r\n@attribute a {x}\n@data\ny\n", "not valid ARFF"),
    ],
)
def test_malformed_file_is_rejected(write_file, contents, message):
    with pytest.raises(InputError, match=message):
        read_cells(write_file(contents))


def test_invalid_cell_does_not_make_a_numeric_column_categorical(write_file):
    path = write_file("a,b\n" + "".join(f"{n},1\n" for n in range(30)) + "unknown,1\n")
    with pytest.raises(InputError, match="numbers, except for 'unknown'"):
        convert_query(path, path)
    assert read_cells(path, na="unknown")["a"][-2:] == [29, None]


def test_query_uses_the_training_date_format_only_if_ambiguous(write_file, monkeypatch):
    training_path = write_file("day,n\n01/02/2024,1\n25/01/2024,1\n03/01/2024,1\n", "training.csv")
    assert convert_query(training_path, write_file("day,n\n02/01/2024,1\n01/25/2024,1\n"))[:, 0].tolist() == [2, 1]
    with pytest.warns(Notice, match="as in training"):
        assert convert_query(training_path, write_file("day,n\n02/01/2024,1\n"))[:, 0].tolist() == [0]
    monkeypatch.setattr(text, "_FIRST_BLOCK_CHARACTERS", 400)
    with pytest.warns(Notice), pytest.raises(InputError, match="'01/25/2024'"):
        convert_query(training_path, write_file("day,n\n" + "02/01/2024,1\n" * 99 + "01/25/2024,1\n"))


@pytest.mark.parametrize(
    "values",
    [
        ["007", "7"],
        ["1.1", "1.10"],
        ["1" * 21, "1" * 20 + "2"],
        [2**64 - 1, 1],
        [-5, 1],
        ["+44", "-1"],
        ["1e3", "1000"],
        ["yes", "no"],
    ],
)
def test_ids_round_trip(write_file, values):
    with profile_table(write_file("key,x\n" + "".join(f"{value},1\n" for value in values)), id="key") as profile:
        assert next(profile.iter_chunks(profile.schema)).ids.to_pylist() == values


@pytest.mark.parametrize("values", [["01", "1"], [True, False], ["None", "NA"], [0.5, 2.0]])
def test_labels_round_trip(write_file, values):
    with profile_table(write_file("y,x\n" + "".join(f"{value},1\n" for value in values)), target="y") as profile:
        assert repr(profile.sample_labels[0].to_pylist()) == repr(values)


@pytest.mark.parametrize(
    ("contents", "names"),
    [
        ("1,5,a\n2,?,b\n", [0, 1, 2]),
        ("p,x,s\ne,x,s\np,b,y\n", [0, 1, 2]),
        ("a,,,,\nb,1,2,3,4\nc,1,2,3,4\n", [0, 1, 2, 3, 4]),
        ("class,shape\ne,x\np,b\n", ["class", "shape"]),
        ("land,2019,2020,2021\nx,1,2,3\ny,4,5,6\n", ["land", "2019", "2020", "2021"]),
        ('"a" "b"\n"1" 5 6\n"2" 7 8\n', ["Unnamed: 0", "a", "b"]),
        ("a,b,\n1,2\n3,4\n", ["a", "b"]),
    ],
)
def test_header_is_inferred_without_losing_rows(write_file, contents, names):
    columns = read_cells(write_file(contents))
    assert list(columns) == names
    assert len(columns[names[0]]) == contents.count("\n") - isinstance(names[0], str)


def test_quoted_line_break_is_preserved_at_a_block_boundary(write_file, monkeypatch):
    monkeypatch.setattr(text, "_FIRST_BLOCK_CHARACTERS", 101)
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 37)
    assert read_cells(write_file("a,b\n" + '1,"x\n""y"",\nz"\n' * 60))["b"] == ['x\n"y",\nz'] * 60


def test_standard_input_is_read_once(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN_CSV.encode())))
    table = read_table("-")
    assert read_typed_columns(table)[1][2].to_pylist() == DAYS
    with pytest.raises(InputError, match="only once"):
        read_typed_columns(table)


def test_names_and_categorical_options_are_applied(write_file):
    with profile_table(read_table(write_file("10,1\n20,2\n"), names=["zip", "n"], categorical="zip")) as profile:
        assert [(feature.name, feature.categories) for feature in profile.schema.features] == [
            ("zip", (10, 20)),
            ("n", None),
        ]


@pytest.mark.parametrize("suffix", ["parquet", "feather", "xlsx"])
def test_files_written_by_pandas_are_read(tmp_path, suffix):
    frame, path = pd.DataFrame(EXPECTED, index=[5, 3, 9]), tmp_path / f"t.{suffix}"
    if suffix == "xlsx":
        frame.to_excel(path, index=False, startrow=2, startcol=1)
    else:
        getattr(frame, f"to_{suffix}")(path)
    assert read_cells(path) == EXPECTED


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"a": [1], "b": [2]}).to_excel(workbook, sheet_name="old", index=False)
        pd.DataFrame(EXPECTED).to_excel(workbook, sheet_name="new", index=False)
    with pytest.raises(InputError, match="sheet="):
        read_cells(tmp_path / "t.xlsx")
    assert read_cells(tmp_path / "t.xlsx", sheet="new") == read_cells(tmp_path / "t.xlsx", sheet=1) == EXPECTED


def test_arrays_are_selected_by_key_and_concatenated_column_wise(tmp_path):
    x, y = np.array([[1.0, 2], [3, 4]], ">f4"), np.array([b"a", b"b"])
    np.save(tmp_path / "t.npy", x)
    sparse.save_npz(tmp_path / "sparse.npz", sparse.csr_array(x.astype(float)))
    assert read_cells(tmp_path / "t.npy") == read_cells(tmp_path / "sparse.npz") == {0: [1, 3], 1: [2, 4]}
    np.savez(tmp_path / "t.npz", x=x, y=y)
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["x"], file["y"] = x, y
    for name in ("t.npz", "t.h5"):
        assert read_cells(tmp_path / name, key=["x", "y"]) == {0: [1, 3], 1: [2, 4], "y": ["a", "b"]}
        with pytest.raises(InputError, match="'x', 'y'"):
            read_cells(tmp_path / name)


def test_dense_and_sparse_arff_are_read(write_file):
    header = "% note\n@relation r\n@attribute 'a b' numeric\n@attribute c {no,'y es'}\n"
    expected = {"a b": [0, None], "c": ["y es", "no"]}
    assert (
        read_cells(write_file(header + "@data\n0,'y es'\n?,no\n"))
        == read_cells(write_file(header + "@data\n{1 'y es'}\n{0 ?}\n"))
        == expected
    )
    assert read_cells(write_file(header + '@attribute d date "yyyy-MM-dd"\n@data\n0,no,2024-01-31\n'))["d"] == DAYS[:1]


def test_libsvm_query_may_omit_all_zero_columns(write_file):
    training_path = write_file("+1 1:0.5 3:2\n-1 2:1\n", "training")
    assert read_cells(training_path) == {"1": [0.5, 0], "2": [0, 1], "3": [2, 0], "target": [1, -1]}
    with profile_table(training_path, target="target") as profile:
        assert next(profile.schema.iter_matrices(write_file("0 2:7\n"))).tolist() == [[0, 7, 0]]


def test_polars_128_bit_integers_are_rejected_by_name():
    import polars as pl

    frame = pl.DataFrame({"wide": pl.Series([1, 2], dtype=pl.Int128)})
    for source in frame, frame.lazy():
        with pytest.raises(InputError, match="'wide' has the type Int128"):
            read_typed_columns(source)
    with pytest.raises(InputError, match="Int128"):
        read_typed_columns(frame.lazy().collect_batches())
