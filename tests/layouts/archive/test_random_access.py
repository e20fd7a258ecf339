"""Reading the code of one row decodes only some chunks of a lossy archive."""

import numpy as np
import pytest

import bpformat as bp
from bpformat.layouts.archive.chunks import ChunkCoder


@pytest.mark.parametrize("id", [None, "key"])
def test_explain_decodes_only_the_first_chunk_and_that_of_its_row(tmp_path, monkeypatch, id):
    row_indices = np.arange(200_000)
    table = {"x": row_indices % 7, "y": row_indices % 7 > 2, **({id: row_indices[::-1].copy()} if id else {})}
    with bp.compress(table, tmp_path / "mapped.bitpaths", target="y", id=id, trees=1, depth=2) as mapped:
        bp.convert(tmp_path / "mapped.bitpaths", tmp_path / "archive.bitpaths", layout="archive")
        row_counts, unpack = [], ChunkCoder._unpack_chunk
        monkeypatch.setattr(ChunkCoder, "_unpack_chunk", lambda *args: row_counts.append(args[1][0]) or unpack(*args))
        with bp.open(tmp_path / "archive.bitpaths") as archive:
            for row_id in mapped.ids[-7:]:
                assert archive.explain(row_id) == mapped.explain(row_id)
            assert row_counts == [1 << 16, 200_000 % (1 << 16)]
            np.testing.assert_array_equal(archive.codes(mapped.ids[::-70_001]), mapped.codes(mapped.ids[::-70_001]))
            np.testing.assert_array_equal(archive.codes(), mapped.codes())
