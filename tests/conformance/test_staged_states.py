"""Both readers against the staged states of `spec/shards.md`."""

import shutil

import pytest

import bpformat as bp
from spec import reference_reader
from spec.reference_reader.container import Container
from tests.conformance.generators.container_edits import edit_container
from tests.conformance.golden_files import EXPECTED, GOLDEN

EXPECTED_IDS = [row[0] for row in EXPECTED["numbered"]["rows"]]


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(GOLDEN / "numbered", tmp_path / "numbered")


def read_ids(path):
    reference_ids = [row.id for row in reference_reader.read(path).rows]
    with bp.open(path) as ds:
        assert list(ds.ids) == reference_ids
    return reference_ids


def test_staged_state_is_read_only_through_shard_list(directory):
    assert read_ids(directory) == EXPECTED_IDS
    assert 2 in set(read_ids(directory / "b.bitpaths")) - set(EXPECTED_IDS)


def test_next_update_applies_staged_states(directory):
    def read_flags():
        return Container((directory / "b.bitpaths").read_bytes()).find_current_commit().reader_flags

    assert read_flags() == 2
    bp.delete(directory, [])
    assert read_flags() == 0
    assert read_ids(directory) == EXPECTED_IDS
    assert 2 not in read_ids(directory / "b.bitpaths")
    assert not list(directory.glob("*.staged"))


@pytest.mark.parametrize(
    ("name", "staged"),
    [
        ("shards.list", ["b.bitpaths"]),
        ("shards.list", {"b.bitpaths": 1}),
        ("shards.list", {"b.bitpaths": "../numbered/b.bitpaths"}),
        ("b.bitpaths", {}),
        ("b.bitpaths", 1),
    ],
)
def test_invalid_staged_key_is_corruption(directory, name, staged):
    path = directory / name
    path.write_bytes(edit_container(path.read_bytes(), {"staged": staged}))
    with pytest.raises(bp.CorruptFileError):
        bp.verify(directory)
    with pytest.raises(reference_reader.CorruptFileError):
        reference_reader.read(directory)
