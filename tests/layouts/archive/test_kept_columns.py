import numpy as np
import pandas as pd

import bpformat as bp
from bpformat.layouts.archive.value_chunks import ValueChunkReader


def test_kept_columns_are_not_decoded_once_each(tmp_path, monkeypatch):
    table = pd.DataFrame(np.random.default_rng(0).integers(9, size=(200, 12))).add_prefix("c")
    names, passes, iter_columns = list(table)[2:], [], ValueChunkReader.iter_columns
    ds = bp.compress(table, tmp_path / "file", target="c0", keep=names, lossless=True, layout="archive")
    monkeypatch.setattr(ValueChunkReader, "iter_columns", lambda *args: passes.append(args) or iter_columns(*args))
    np.testing.assert_array_equal(ds.kept[names], table[names])
    assert len(passes) <= 2
