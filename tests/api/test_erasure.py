"""Erasure of the categories of features by `compact`."""

import zlib
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main
from bpformat.shards.update import DirectoryUpdate

ADDRESS = "ann@example.org"
ADDRESSES = np.array([ADDRESS, "bob@example.org", "eve@example.org"] * 40)
TABLE = pd.DataFrame({"email": ADDRESSES, "x": np.arange(120) % 7, "y": np.arange(120) % 3 == 1})
OTHER_ROWS = TABLE[TABLE.email != ADDRESS]


def has_trace(path, text):
    """Search the bytes of a file, and the deflate stream at each of its offsets."""
    data = path.read_bytes()
    for offset in range(len(data)):
        with suppress(zlib.error):
            if text.encode() in zlib.decompressobj(-15).decompress(data[offset:]):
                return True
    return text.encode() in data


def read_answers(path):
    bp.verify(path)
    with bp.open(path) as dataset:
        return dataset.codes().tolist(), dataset.encode(OTHER_ROWS).tolist(), dataset.predict_proba(OTHER_ROWS).tolist()


def write_shards(directory, table=TABLE):
    forest = bp.compress(table[:60], directory / "1.bitpaths", target="y", trees=4, depth=3).forest
    bp.compress(table[60:], directory / "2.bitpaths", target="y", forest=forest, layout="archive").close()


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("name", ["1.bitpaths", ""], ids=["file", "directory"])
def test_erased_category_leaves_no_trace_and_changes_no_answer(tmp_path, name, dtype):
    write_shards(tmp_path, TABLE.astype({"email": dtype}))
    path = tmp_path / name
    bp.delete(path, bp.open(path).ids[::3])
    expected = read_answers(path)
    assert has_trace(tmp_path / "1.bitpaths", ADDRESS)
    assert main(["compact", str(path), "--erase", ADDRESS]) == 0
    assert read_answers(path) == expected
    assert not any(has_trace(file, ADDRESS) for file in ([path] if name else tmp_path.iterdir()))


def test_numeric_category_is_erased_by_column(tmp_path):
    table = TABLE.assign(email=pd.Categorical([5550101, 5550102, 5550103] * 40))
    dataset = bp.compress(table, tmp_path / "t.bitpaths", target="y", trees=4, depth=3)
    bp.compact(tmp_path / "t.bitpaths", erase={"email": [5550102]})
    dataset.refresh()
    assert set(dataset.forest.schema.features[0].categories) == {5550101, 5550103, 2**63 - 1}
    with pytest.raises(bp.InputError, match="not a feature"):
        bp.compact(tmp_path / "t.bitpaths", erase={"mail": 1})


def test_interrupted_erasure_leaves_directory_readable_and_is_finished(tmp_path, monkeypatch):
    write_shards(tmp_path)
    expected = read_answers(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DirectoryUpdate, "_write_copy", interrupt)
        bp.compact(tmp_path, erase=ADDRESS)
    assert read_answers(tmp_path) == expected
    bp.delete(tmp_path, [])
    assert read_answers(tmp_path) == expected
    assert not any(has_trace(file, ADDRESS) for file in tmp_path.iterdir())
