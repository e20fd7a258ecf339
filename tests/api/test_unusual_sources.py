"""Sources that need special handling: open database results, 128-bit integers and tables without a feature."""

import duckdb
import polars as pl
import pyarrow as pa
import pytest

import bpformat as bp
from spec import reference_reader


@pytest.mark.parametrize("operation", ["compress", "encode"])
def test_connection_is_usable_while_error_is_referenced(operation, mapped_path, tmp_path):
    with duckdb.connect() as connection, bp.open(mapped_path) as ds:
        relation = connection.sql("SELECT range AS x FROM range(10)")
        with pytest.raises(bp.InputError) as error_info:
            bp.compress(relation, tmp_path / "a", target="absent") if operation == "compress" else ds.encode(relation)
        assert connection.sql("SELECT 1").fetchall() == [(1,)], error_info


def test_128_bit_series_is_rejected_by_name(tmp_path):
    wide = pl.Series("wide", [0, 0, 1, 1], dtype=pl.Int128)
    for table, target in ({"x": [1, 2, 3, 4]}, wide), ({"x": wide, "y": [0, 0, 1, 1]}, "y"):
        with pytest.raises(bp.InputError, match="'wide' has the type Int128"):
            bp.compress(table, tmp_path / "a", target=target)


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
@pytest.mark.parametrize("target", [None, "label"])
def test_lossless_file_restores_table_of_free_text(layout, target, tmp_path):
    notes = [None, "", *(f"note number {index}" for index in range(48))]
    table = pa.table({"note": notes, "title": notes[::-1]} | ({"label": ["a"] * 10 + ["b"] * 40} if target else {}))
    path = tmp_path / "text"
    with pytest.raises(bp.InputError, match="no usable feature"):
        bp.compress(table, path, target=target)
    with pytest.warns(bp.Notice, match="same code"):
        ds = bp.compress(table, path, target=target, lossless=True, layout=layout)
    with ds:
        assert ds.to_arrow().equals(table)
        assert ds.decode()["note"].tolist()[2:] == notes[2:]
        assert not target or ds.predict(table[:2]).tolist() == ["b", "b"]
    bp.verify(path)
    if layout == "mapped":
        bp.append(path, table)
        with bp.open(path) as ds:
            assert ds.to_arrow().equals(pa.concat_tables([table, table]))
    elif layout == "archive":
        assert len(reference_reader.read(path).rows) == len(table)
