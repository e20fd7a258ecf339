"""An archive has chunks of format 1 unless one would hold too much text."""

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.core import sizes
from bpformat.layouts.archive import chunks
from spec.reference_reader.container import Container

ROW_COUNT = 2500
MAX_CHUNK_BYTES = 50_000


@pytest.fixture(autouse=True)
def _shrink_chunks(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_CHUNK_COLUMN_BYTES", MAX_CHUNK_BYTES)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_ROWS", 1024)


def write_archive(path, long_rows, threads=1):
    """Write an archive with long text in `long_rows`, check its rows, and return its container."""
    x = np.random.default_rng(0).normal(size=ROW_COUNT)
    text = [None if row == 5 else f"{row:4}" * (250 if row in long_rows else 1) for row in range(ROW_COUNT)]
    table = pd.DataFrame({"x": x, "y": np.where(x > 0, "a", "b"), "text": text, "gain": np.where(x > 1, np.nan, x)})
    options = {"target": "y", "keep": ["text", "gain"], "trees": 3, "depth": 3, "threads": threads}
    with bp.compress(table, path, layout="archive", **options) as dataset:
        pd.testing.assert_frame_equal(dataset.to_pandas(), table.drop(columns="x"))
        np.testing.assert_array_equal(dataset.codes(), dataset.encode(table))
    return Container(path.read_bytes())


@pytest.mark.parametrize("long_rows", [range(200), range(2200, 2400)], ids=["first-chunk", "last-chunk"])
def test_long_text_is_written_in_chunks_limited_by_bytes(tmp_path, long_rows):
    container = write_archive(tmp_path / "a.bitpaths", long_rows)
    assert container.find_current_commit().reader_flags == 2
    chunk_indices = np.cumsum([chunk["rows"] for chunk in container.manifest["chunks"]]).searchsorted(
        long_rows, "right"
    )
    assert np.bincount(chunk_indices).max() <= MAX_CHUNK_BYTES // 1000
    write_archive(tmp_path / "b.bitpaths", long_rows, threads=2)
    assert (tmp_path / "a.bitpaths").read_bytes() == (tmp_path / "b.bitpaths").read_bytes()


def test_short_text_is_written_in_chunks_of_format_1(tmp_path):
    container = write_archive(tmp_path / "a.bitpaths", range(20))
    assert container.find_current_commit().reader_flags == 0
    assert list(map(set, container.manifest["chunks"])) == [{"ids", "labels", "kept", "codes"}] * 3
