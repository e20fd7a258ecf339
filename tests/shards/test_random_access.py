"""Reading some rows or columns of shards does not decode the others."""

from unittest import mock

import numpy as np
import pyarrow as pa

import bpformat as bp
from bpformat.layouts.archive import value_chunks


def write_shards(directory, tables):
    forest = None
    for index, table in enumerate(tables):
        path = directory / f"{index}.bitpaths"
        with bp.compress(table, path, lossless=True, layout="archive", forest=forest, trees=2, depth=2) as dataset:
            forest = dataset.forest


def test_rows_of_wide_archive_shards_decode_one_chunk_once(tmp_path):
    table = pa.table({f"x{index}": np.random.default_rng(index).integers(9, size=40) for index in range(12)})
    write_shards(tmp_path, [table[:20], table[20:]])
    with (
        bp.open(tmp_path) as dataset,
        mock.patch.object(value_chunks, "decode_columns", wraps=value_chunks.decode_columns) as decode_spy,
    ):
        assert dataset.to_arrow(ids=[25, 22]) == table.take([25, 22])
    assert decode_spy.call_count == 1


def test_shards_may_differ_in_field_metadata(tmp_path):
    table = pa.table({"x": np.arange(8) / 2})
    annotated = table.cast(pa.schema([table.field("x").with_metadata({"unit": "m"})]))
    write_shards(tmp_path, [annotated[:4], table[4:]])
    with bp.open(tmp_path) as dataset:
        assert dataset.to_arrow().equals(annotated, check_metadata=True)
