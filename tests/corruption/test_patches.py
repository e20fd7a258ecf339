"""The rules of patches that a file with valid checksums can violate."""

import numpy as np
import pytest

import bpformat as bp
from tests.api.update_samples import make_table, write_file
from tests.conformance.generators.container_edits import edit_container

PATCH = "segments.0.labels.0.patches.0"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = write_file(tmp_path_factory.mktemp("patches") / "t", make_table(2000, y=np.arange(2000) % 2))
    bp.update_rows(path, {"id": [3, 5], "y": [0, 0]})
    return path.read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{PATCH}.rows": np.uint32([5, 3]).tobytes()}, "increasing and in range"),
        ({f"{PATCH}.rows": np.uint32([3, 3]).tobytes()}, "increasing and in range"),
        ({f"{PATCH}.rows": np.uint32([3, 2000]).tobytes()}, "increasing and in range"),
        ({f"{PATCH}.rows": b""}, "increasing and in range"),
        ({f"{PATCH}.rows": b"abc"}, "patch"),
        ({f"{PATCH}.rows": np.uint32([3, 5, 6]).tobytes()}, "'y'"),
        ({f"{PATCH}.type": "float64"}, "not narrower"),
        ({f"{PATCH}.data": np.int64([1]).tobytes()}, "class counts"),
        ({PATCH: 1}, "list of maps"),
        ({"segments.0.labels.0.patches": {}}, "list of maps"),
        ({"segments.0.ids.patches": []}, "label or kept column"),
    ],
)
def test_invalid_patch_is_rejected(tmp_path, data, changes, message):
    (path := tmp_path / "t").write_bytes(edit_container(data, changes))
    with pytest.raises(bp.CorruptFileError, match=message):
        bp.verify(path)
