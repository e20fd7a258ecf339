import inspect
import pickle

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat._utils.optional import import_extra

TABLE = pd.DataFrame({"x": np.arange(60) % 7 / 2, "color": ["red", "green", "blue"] * 20, "y": list("aabb") * 15})
FREE_TEXT_TABLE = TABLE.assign(note=[f"note number {index}" for index in range(60)])
UNSEEN_CATEGORY_TABLE = TABLE[:2].assign(color="purple")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "table.bitpaths"
    bp.compress(TABLE, path, target="y", trees=3).close()
    return path


@pytest.mark.parametrize(
    "call",
    [
        lambda path: bp.compress(FREE_TEXT_TABLE, path, target="y", trees=3, overwrite=True),
        lambda path: bp.append(path, UNSEEN_CATEGORY_TABLE),
        lambda path: bp.open(path).predict(UNSEEN_CATEGORY_TABLE),
        lambda _: bp.BitpathsClassifier().fit(FREE_TEXT_TABLE.drop(columns="y"), TABLE["y"]),
    ],
    ids=["compress", "append", "predict", "estimator fit"],
)
def test_notice_points_at_caller(path, call):
    with pytest.warns(bp.Notice) as caught:
        call(path)
    locations = {(warning.filename, warning.lineno) for warning in caught if warning.category is bp.Notice}
    assert locations == {(inspect.getfile(call), call.__code__.co_firstlineno)}


@pytest.mark.parametrize("path", [None, "table.bitpaths"])
@pytest.mark.parametrize(
    "error_type", [bp.Error, bp.InputError, bp.CorruptFileError, bp.UnsupportedVersionError, bp.MissingExtraError]
)
def test_pickling_preserves_path_reason_and_message(error_type, path):
    error = error_type("the reason", path=path)
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is error_type
    assert (restored.path, restored.reason, str(restored)) == (path, "the reason", str(error))


def test_pickling_preserves_corruption_summary():
    error = bp.CorruptFileError("it lacks a shard", path="shards", summary="is incomplete")
    assert str(pickle.loads(pickle.dumps(error))) == "shards is incomplete: it lacks a shard."


def test_missing_extra_error_is_exported():
    assert "MissingExtraError" in bp.__all__
    assert issubclass(bp.MissingExtraError, bp.Error) and issubclass(bp.MissingExtraError, ImportError)
    with pytest.raises(bp.MissingExtraError, match="install"):
        import_extra("module_that_is_not_installed", "dask")
