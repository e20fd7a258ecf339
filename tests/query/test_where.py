"""Row filters: Series alignment and `--where`; and `--carry`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import bpformat as bp
from bpformat.cli import main

TABLE = pd.DataFrame({"x": np.arange(20.0), "y": list("ab") * 10, "key": [f"k{row}" for row in range(20)]})
MASK = np.arange(20) % 3 == 0


@pytest.fixture
def path(tmp_path):
    bp.compress(TABLE, tmp_path / "a.bitpaths", target="y", id="key").close()
    return tmp_path / "a.bitpaths"


def test_series_is_aligned_by_id(path):
    with bp.open(path) as dataset:
        for where in (pd.Series(MASK), pd.Series(MASK, TABLE["key"]), pd.Series(MASK, TABLE["key"]).sort_values()):
            assert set(dataset.kneighbors(TABLE[:1], 20, where=where)[1][0]) == set(TABLE["key"][MASK])


@pytest.mark.parametrize("id", ["key", None])
def test_series_with_reordered_row_numbers_is_refused(tmp_path, id):
    with (
        bp.compress(TABLE, tmp_path / "a.bitpaths", target="y", id=id) as dataset,
        pytest.raises(bp.InputError, match="row numbers in another order"),
    ):
        dataset.predict(TABLE, where=pd.Series(MASK).sort_values())


def test_integer_ids_take_precedence_except_over_a_default_index(tmp_path):
    ids = np.arange(20)[::-1]
    with bp.compress(TABLE.assign(key=ids), tmp_path / "a.bitpaths", target="y", id="key") as dataset:
        for where in (pd.Series(MASK), pd.Series(MASK, ids).sort_values(), pd.Series(MASK, ids).sort_index()):
            assert set(dataset.kneighbors(TABLE[:1], 20, where=where)[1][0]) == set(ids[MASK])


@pytest.mark.parametrize("index", [range(5, 25), [0] * 20])
def test_series_with_an_unrelated_index_is_matched_by_position(path, index):
    with bp.open(path) as dataset, pytest.warns(bp.Notice, match="by position"):
        assert set(dataset.kneighbors(TABLE[:1], 20, where=pd.Series(MASK, index))[1][0]) == set(TABLE["key"][MASK])


def test_condition_without_a_match_gives_a_notice(path, capfd):
    assert main(["neighbors", str(path), "--where", "y=c"]) == 0
    assert "No stored row matches --where 'y=c'" in capfd.readouterr().err


@pytest.mark.parametrize("suffix", ["csv", "parquet", "feather"])
def test_carried_categories_differ_between_row_groups(path, tmp_path, suffix):
    groups = [[f"{prefix}{row}" for row in range(count)] for prefix, count in [("p", 2), ("q", 300)]]
    tables = [pa.table({"x": np.zeros(len(names)), "tag": pa.array(names).dictionary_encode()}) for names in groups]
    with pq.ParquetWriter(query_path := tmp_path / "queries.parquet", tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    output_path = tmp_path / f"output.{suffix}"
    assert main(["predict", str(path), str(query_path), "--carry", "tag", "-o", str(output_path)]) == 0
    assert getattr(pd, f"read_{suffix}")(output_path)["tag"].tolist() == groups[0] + groups[1]
