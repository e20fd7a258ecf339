import array
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bpformat._utils import limits
from bpformat.container import MAGIC, Snapshot, create_container, pack_record, unpack_record
from bpformat.errors import CorruptFileError, InputError
from tests.container.samples import append_payload, compact_file, read_payloads, read_verified, write_file
from tests.container.simulated_disk import SimulatedDisk

parametrize_growable = pytest.mark.parametrize("growable", [True, False])


@parametrize_growable
def test_buffer_types_round_trip_as_bytes(tmp_path, growable):
    matrix = np.arange(12, dtype="<u2").reshape(3, 4)
    arrays = [matrix, matrix.T, matrix[:, ::2], np.zeros((0, 3)), np.array(5), np.array(["2020-01-01"], "M8[ns]")]
    buffers = [b"", b"abc", bytearray(b"de"), memoryview(b"f"), array.array("i", [1, 2])]
    path = write_file(tmp_path / "f", *arrays, *buffers, growable=growable)
    assert read_verified(path) == (1, [item.tobytes() for item in arrays] + [bytes(item) for item in buffers])
    assert path.read_bytes().startswith(MAGIC)


@parametrize_growable
def test_sections_near_block_boundaries_round_trip(tmp_path, growable):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(blocks * 2**20 + extra) for blocks in (1, 4) for extra in (-1, 0, 1)]
    assert read_verified(write_file(tmp_path / "f", *payloads, growable=growable))[1] == payloads


def test_sections_can_be_nested_anywhere_in_manifest(tmp_path):
    with create_container(tmp_path / "f", growable=False) as writer:
        first, second = writer.add_section(b"a"), writer.add_section(b"bc")
        writer.commit({"deep": [{"nested": (second, first)}], "duplicate": first, 3: np.int64(2**62), "none": None})
    snapshot = Snapshot(tmp_path / "f")
    assert snapshot.manifest == {"deep": [{"nested": [second, first]}], "duplicate": first, 3: 2**62, "none": None}
    assert [section.length for section in snapshot.list_sections()] == [1, 2]
    assert snapshot.size == snapshot.path.stat().st_size
    for invalid_section in None, [first], 5:
        with pytest.raises(CorruptFileError, match="not a section of this file"):
            snapshot.read(invalid_section)


def test_views_are_aligned_read_only_and_outlive_snapshot(tmp_path):
    path = write_file(tmp_path / "f", b"a", b"bc")
    append_payload(path, b"def")
    with Snapshot(path) as snapshot:
        views = [snapshot.read(section) for section in snapshot.list_sections()]
    assert [view.tobytes() for view in views] == [b"a", b"bc", b"def"]
    assert not any(view.ctypes.data % 64 or view.flags.writeable or view.flags.owndata for view in views)
    with pytest.raises(InputError, match="closed"):
        read_payloads(snapshot)


def test_fixed_file_overhead_is_under_100_bytes(tmp_path):
    assert write_file(tmp_path / "f", bytes(1001), growable=False).stat().st_size < 1101


def test_concurrent_section_reads(tmp_path):
    snapshot = Snapshot(write_file(tmp_path / "f", np.ones(9_000_000, np.uint8)), threads=2)
    with ThreadPoolExecutor(4) as pool:
        assert [view.sum() for view in pool.map(snapshot.read, snapshot.list_sections() * 4)] == [9_000_000] * 4


def test_snapshot_is_isolated_from_later_changes(tmp_path):
    path = write_file(tmp_path / "f", b"old" * 9000)
    snapshot = Snapshot(path)
    append_payload(path, b"more")
    compact_file(path)
    write_file(path, b"new", overwrite=True)
    path.unlink()
    assert read_payloads(snapshot) == [b"old" * 9000]
    snapshot.verify()


def test_commit_ids_are_equal_only_for_copies(tmp_path):
    path = write_file(tmp_path / "f", b"a")
    ids = [Snapshot(path).commit_id]
    for change in (
        compact_file,
        lambda path: append_payload(path, b""),
        lambda path: write_file(path, b"b", overwrite=True),
    ):
        change(path)
        ids.append(Snapshot(path).commit_id)
    assert len(set(ids)) == 4
    assert Snapshot(write_file(tmp_path / "copy", b"a")).commit_id == ids[0]


def test_non_regular_files_are_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, error in ("pipe", CorruptFileError), ("absent", FileNotFoundError), ("", IsADirectoryError):
        for operation in Snapshot, compact_file:
            with pytest.raises(error):
                operation(tmp_path / name)


def test_exit_without_commit_creates_no_file(tmp_path):
    with create_container(tmp_path / "f", growable=True) as writer:
        writer.add_section(b"a")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="writer is closed"):
        writer.commit({})


@pytest.mark.parametrize("manifest", [{"a": {1}}, {"a": 2**64}, {"a": "\ud800"}, {(1, 2): 3}, [], {"a": bytes(200)}])
def test_unreadable_manifest_is_not_committed(tmp_path, monkeypatch, manifest):
    monkeypatch.setattr(limits, "MAX_MANIFEST_BYTES", 100)
    with pytest.raises(InputError), create_container(tmp_path / "f", growable=False) as writer:
        writer.commit(manifest)
    assert not list(tmp_path.iterdir())


def test_writer_is_usable_after_failed_add_section(tmp_path):
    with (
        SimulatedDisk(tmp_path, full_after=1, max_failures=1),
        create_container(tmp_path / "f", growable=False) as writer,
    ):
        with pytest.raises(OSError, match="No space"):
            writer.add_section(bytes(5000))
        writer.commit({"payloads": [writer.add_section(b"less")]})
    assert read_verified(tmp_path / "f") == (1, [b"less"])


def test_records_round_trip_through_sections(tmp_path):
    record = {"text": "é", "bytes": b"\0", "numbers": [2**64 - 1, -(2**63), 0.1, True, None], 1: {}}
    snapshot = Snapshot(write_file(tmp_path / "f", pack_record(record)))
    assert unpack_record(snapshot.read(snapshot.list_sections()[0])) == record
    with pytest.raises(InputError, match="Section"):
        pack_record(snapshot.manifest)
