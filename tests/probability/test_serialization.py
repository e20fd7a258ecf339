import contextlib
import copy
import random
import subprocess
import sys
import zlib

import msgpack
import numpy as np
import pandas as pd
import pytest

from bpformat import CorruptFileError, InputError, UnsupportedVersionError
from bpformat.container import pack_record, unpack_record
from bpformat.probability.document import is_ptree, read_info
from bpformat.probability.tree import ProbabilityTree


@pytest.fixture(params=[1, 60], ids=["exact", "generalizing"])
def tree_path(request, residents, tmp_path):
    table = residents[["age", "town", "pay"]].assign(when=pd.Timestamp("2024", tz="Asia/Tokyo"))
    ProbabilityTree.fit(table, bins={"pay": 3}, min_count=request.param).save(tmp_path / "t.ptree")
    return tmp_path / "t.ptree"


def read_unpacked_document(path):
    document = msgpack.unpackb(path.read_bytes())
    return document | {"body": unpack_record(document["body"])}


def write_with_valid_checksum(path, document):
    payload = msgpack.packb(document | {"body": pack_record(document["body"]), "crc32": bytes(4)})[:-4]
    path.write_bytes(payload + zlib.crc32(payload).to_bytes(4, "little"))


def test_all_types_round_trip(all_types_table, tmp_path):
    tree = ProbabilityTree.fit(all_types_table)
    tree.save(tmp_path / "t.ptree")
    with ProbabilityTree.load(tmp_path / "t.ptree") as loaded:
        pd.testing.assert_frame_equal(loaded.sample(50, seed=1), tree.sample(50, seed=1), check_exact=True)


@pytest.mark.parametrize("min_count", [1, 20])
def test_loaded_trees_sample_equal_rows_only_with_a_seed(residents, tmp_path, min_count):
    tree = ProbabilityTree.fit(residents, min_count=min_count)
    tree.save(tmp_path / "t.ptree")
    first, second = (ProbabilityTree.load(tmp_path / "t.ptree") for _ in range(2))
    assert not first.sample(100).equals(second.sample(100))
    for given in (None, {"owns": True}):
        assert first.sample(100, seed=1, given=given).equals(tree.sample(100, seed=1, given=given))


def test_save_replaces_a_file_only_with_overwrite(tree_path):
    tree = ProbabilityTree.fit({"a": [1]})
    with pytest.raises(FileExistsError):
        tree.save(tree_path)
    tree.save(tree_path, overwrite=True)
    assert read_info(tree_path)["columns"] == [{"name": "a", "type": "int64", "values": 1}]


def test_spec_example_matches_written_file(tmp_path):
    ProbabilityTree.fit({"a": [5, 5, 5, 7], "b": ["x", "y", "y", None]}).save(tmp_path / "t.ptree")
    document = msgpack.unpackb((tmp_path / "t.ptree").read_bytes())
    body = msgpack.unpackb(zlib.decompress(document["body"][4:], -15))
    assert body["arrays"] == {"shared": [1, b"\0\1\0"], "codes": [1, b"\0\1\0\1\2"], "counts": [1, b"\1\2\1"]}
    offsets = np.array([0, 1, 2, 2], "<i8").tobytes()
    assert body["columns"][1] == {"details": [], "buffers": {"data": b"xy", "offsets": offsets, "missing": b"\0\0\1"}}


def test_signature_and_info_need_no_heavy_imports(tree_path):
    assert is_ptree(tree_path.read_bytes()) and not is_ptree(b"") and not is_ptree(b"\x89HDF\r\n\x1a\n" * 9)
    script = (
        "import sys; from bpformat.probability.document import read_info\n"
        "print(read_info(sys.argv[1])['rows'], {'numba', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tree_path], text=True).strip() == "1500 set()"


def test_every_truncation_and_bit_flip_is_detected(tree_path):
    data = tree_path.read_bytes()
    bit_flips = [
        data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :] for offset in range(len(data))
    ]
    for corrupt_data in [data + b"\0", *(data[:offset] for offset in range(len(data))), *bit_flips]:
        tree_path.write_bytes(corrupt_data)
        with pytest.raises((CorruptFileError, UnsupportedVersionError)):
            ProbabilityTree.load(tree_path)


def test_newer_version_raises_unsupported_version_error(tree_path):
    write_with_valid_checksum(tree_path, read_unpacked_document(tree_path) | {"version": 2})
    with pytest.raises(UnsupportedVersionError, match="upgrade"):
        ProbabilityTree.load(tree_path)


def mutate_document(document, rng):
    """Replace one randomly chosen byte or element."""
    container, key = document, rng.choice(["rows", "min_count", "columns", "body", "body", "body", "body"])
    while isinstance(container[key], dict | list) and container[key] and rng.random() < 0.95:
        container = container[key]
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    if isinstance(container[key], bytes) and container[key] and rng.random() < 0.9:
        data = bytearray(container[key])
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 127, 255])
        container[key] = bytes(data)
    else:
        container[key] = rng.choice([None, -1, 0, 1, 2, 8, 2**63, 0.5, True, "", "text", "ordered", b"", b"\1", [], {}])


def test_mutated_file_with_valid_checksum_is_rejected_or_usable(tree_path):
    original, rng, rejected_count = read_unpacked_document(tree_path), random.Random(0), 0
    for _ in range(400):
        mutate_document(document := copy.deepcopy(original), rng)
        write_with_valid_checksum(tree_path, document)
        try:
            tree = ProbabilityTree.load(tree_path)
        except CorruptFileError:
            rejected_count += 1
            continue
        assert len(tree.sample(20, seed=0)) == 20 and tree.mode()[1] > 0 and tree.text(limit=9)
        with contextlib.suppress(InputError):
            assert 0 <= tree.probability({"town": "Bay"}) <= 1
    assert rejected_count > 200


@pytest.mark.parametrize(
    ("min_count", "name", "values", "message"),
    [
        (1, "codes", [0, 1, 0, 2], "code of column 1 is out of range"),
        (1, "codes", [1, 0, 0, 1], "sorted"),
        (1, "counts", [2, 3], "sum to the row count"),
        (1, "shared", [0, 2], "less than the column count"),
        (2, "tested", [0, 2, 0, 0], "earlier column"),
        (2, "tested", [0, 0, 1, 0], "come after"),
        (2, "counts", [2, 2, 1, 3], "fewer rows than min_count"),
        (2, "nodes", [1, 3, 1], "too long"),
    ],
)
def test_error_names_the_violated_constraint(tmp_path, min_count, name, values, message):
    path = tmp_path / "t.ptree"
    ProbabilityTree.fit({"a": [0, 0, 1, 1], "b": [0, 0, 1, 1]}, min_count=min_count).save(path)
    document = read_unpacked_document(path)
    document["body"]["arrays"][name] = [1, bytes(values)]
    write_with_valid_checksum(path, document)
    with pytest.raises(CorruptFileError, match=message):
        ProbabilityTree.load(path)
