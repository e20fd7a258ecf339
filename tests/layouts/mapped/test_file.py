"""Mapped files with valid checksums and an invalid structure."""

import contextlib
import copy
import random
import zlib

import numpy as np
import pyarrow as pa
import pytest

import bpformat as bp
from bpformat import container
from bpformat.api.update import append, compact, delete
from bpformat.layouts.mapped.id_lookup import build_lookup
from tests.api.update_samples import make_table, write_file

ROW_COUNT = 1100


@pytest.fixture(scope="module")
def original_contents(tmp_path_factory):
    """File contents by id column. Each file has two segments, gaps in its ids, deletions and a promoted column."""
    contents = {}
    for id in None, "key":
        source = make_table(
            ROW_COUNT + 3, key=np.arange(ROW_COUNT + 3), n=np.int8(1), y=lambda frame: frame.a + frame.c
        )
        path = write_file(tmp_path_factory.mktemp("mapped") / "t", source[: ROW_COUNT + 1], id=id, keep="n")
        delete(path, [1])
        compact(path)
        append(path, source[ROW_COUNT + 1 :].assign(n=300))
        delete(path, [2, 3])
        contents[id] = path.read_bytes()
    return contents


def write_mutated_file(path, data, key_path, change):
    """Replace one value of the manifest, or a section's bytes, by the result of `change`."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with container.begin_transaction(path) as transaction:
        parent = manifest = copy.deepcopy(transaction.snapshot.manifest)
        for key in key_path[:-1]:
            parent = parent[key]
        old = parent[key_path[-1]]
        new = change(transaction.snapshot.read(old).copy() if isinstance(old, container.Section) else old)
        parent[key_path[-1]] = transaction.add_section(new) if isinstance(new, np.ndarray) else new
        transaction.commit(manifest)
    return path


def make_setter(dtype, index, value):
    def change(data):
        data.view(dtype)[index] = value
        return data

    return change


FIRST_SEGMENT = ("segments", 0)


@pytest.mark.parametrize(
    ("id", "key_path", "change", "message"),
    [
        (None, ("description", "next_id"), lambda n: n - 1, "next_id"),
        (None, ("segments", 1, "ids", "first"), lambda n: n - 1, "out of order"),
        (None, ("segments",), lambda segments: segments[::-1], "overlap"),
        (None, ("segments",), lambda segments: segments * 2, "share an index"),
        (None, (*FIRST_SEGMENT, "ids", "jump_ids"), make_setter("i8", 0, 0), "out of order"),
        (None, (*FIRST_SEGMENT, "ids", "jump_ids"), make_setter("i8", 0, -(2**63)), "out of order"),
        (None, (*FIRST_SEGMENT, "ids", "jump_rows"), make_setter("u4", 0, ROW_COUNT), "out of order"),
        (None, (*FIRST_SEGMENT, "deleted", 0), make_setter("u4", 0, 2), "deleted row index is duplicated"),
        (None, (*FIRST_SEGMENT, "deleted", 0), make_setter("u4", 0, ROW_COUNT), "deleted row index .* out of range"),
        (None, (*FIRST_SEGMENT, "deleted", 0), lambda data: data[:7], "multiple of 4"),
        (None, (*FIRST_SEGMENT, "index", "rows"), make_setter("u4", 0, 2**32 - 1), "index"),
        (None, (*FIRST_SEGMENT, "index", "boxes"), make_setter("u1", slice(64), 255), "index does not match"),
        (None, (*FIRST_SEGMENT, "codes"), lambda data: data[:-64], "index"),
        (None, ("segments", 1, "codes"), make_setter("u1", 63, 0b01010101), "padding lanes"),
        (None, ("segments", 1, "codes"), lambda data: data | 1, "padding bits"),
        (None, (*FIRST_SEGMENT, "labels", 0, "data"), make_setter("f8", 0, np.nan), "missing"),
        (None, (*FIRST_SEGMENT, "labels", 0, "data"), make_setter("f8", 0, np.inf), "infinite"),
        (None, (*FIRST_SEGMENT, "kept", 0, "type"), lambda _: "int64", "narrower"),
        ("key", ("segments", 1, "ids", "data"), make_setter("i8", 0, 5), "duplicate id"),
        ("key", (*FIRST_SEGMENT, "ids", "lookup", "tags"), make_setter("u4", 0, 1), "lookup"),
    ],
)
def test_verify_reports_violated_invariant(original_contents, tmp_path, id, key_path, change, message):
    with pytest.raises(bp.CorruptFileError, match=message):
        bp.verify(write_mutated_file(tmp_path / "t", original_contents[id], key_path, change))


def test_verify_detects_invalid_path(tmp_path):
    source = make_table(2, a=[0.0, 1.0])
    data = write_file(tmp_path / "t", source, forest="extra", trees=1, depth=8).read_bytes()
    with pytest.raises(bp.CorruptFileError, match="not a valid path"):
        bp.verify(write_mutated_file(tmp_path / "t", data, (*FIRST_SEGMENT, "codes"), lambda codes: codes ^ 1))


def test_append_verifies_buckets_that_it_reads(original_contents, tmp_path):
    path = write_mutated_file(
        tmp_path / "t", original_contents["key"], (*FIRST_SEGMENT, "ids", "lookup", "tags"), lambda data: data ^ 1
    )
    with pytest.raises(bp.CorruptFileError, match="bucket"):
        append(path, make_table(1, key=7, y=0, n=0))


def delete_one_row(path):
    with contextlib.suppress(bp.InputError):  # The mutation may have changed this id.
        delete(path, [9])


def iter_key_paths(value, prefix):
    yield prefix
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_key_paths(child, (*prefix, key))


@pytest.mark.parametrize("id", [None, "key"])
@pytest.mark.filterwarnings("ignore:.*could not be freed")
def test_invalid_segment_values_raise_only_corrupt_file_error(original_contents, tmp_path, id):
    rng, path, row = random.Random(0), tmp_path / "t", make_table(1, key=-1, y=0, n=0)
    path.write_bytes(original_contents[id])
    values = [None, -1, 2**63, 1.5, True, "x", [], [1], {}, {"first": 0}, np.zeros(0, "u1"), np.full(8, 255, "u1")]
    operations = [
        bp.verify,
        *(
            lambda path, metric=metric: bp.open(path, threads=1).precedents(row, metric=metric)
            for metric in ("hamming", "ercp")
        ),
        lambda path: bp.open(path, threads=1).kneighbors(make_table(20), 300),
        lambda path: bp.open(path, threads=1).predict(make_table(20)),
        lambda path: append(path, row),
        delete_one_row,
        compact,
    ]

    def randomize_bytes(old):
        return np.frombuffer(rng.randbytes(len(old)), "u1") & 0xE0 if isinstance(old, np.ndarray) else old

    rejection_count = 0
    for key_path in iter_key_paths(container.Snapshot(path).manifest["segments"], ("segments",)):
        for change in [randomize_bytes, *(lambda _, value=value: value for value in rng.sample(values, 2))]:
            write_mutated_file(path, original_contents[id], key_path, change)
            for operation in operations:
                try:
                    operation(path)
                except bp.CorruptFileError:
                    rejection_count += 1
    assert rejection_count > 200


def test_id_lookup_matches_spec():
    def compute_bucket_and_tag(word):
        for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            word = (word ^ word >> shift) * multiplier % 2**64
        return divmod(word >> 30, 2**32)  # 1,100 ids have 2 bucket bits.

    def hash_fnv1a(text):
        word = 0xCBF29CE484222325
        for byte in text.encode():
            word = (word ^ byte) * 0x100000001B3 % 2**64
        return word

    integers = range(-50, ROW_COUNT - 50)
    texts = [f"é{n}" for n in integers]
    for ids, words in (
        (pa.array(integers, "int16"), [n % 2**64 for n in integers]),
        (pa.array(texts), map(hash_fnv1a, texts)),
    ):
        lookup, keys = build_lookup(ids), sorted(map(compute_bucket_and_tag, words))
        assert lookup["tags"].tolist() == [tag for _, tag in keys]
        for bucket, (end, checksum) in enumerate(lookup["buckets"]):
            assert end == sum(key_bucket <= bucket for key_bucket, _ in keys)
            assert checksum == zlib.crc32(
                np.array([tag for key_bucket, tag in keys if key_bucket == bucket], "<u4").tobytes()
            )
