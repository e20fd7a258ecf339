"""Rules that a file with valid checksums can violate, tested in every layout that they apply to."""

import re
import struct
import zlib

import msgpack
import numpy as np
import pyarrow as pa
import pytest

import bpformat as bp
from bpformat.core.batch import Batch
from bpformat.layouts.registry import open_dataset_file, write_dataset_file
from tests.corruption.mutations import PackedRecord, disassemble_file
from tests.corruption.samples import QUERY_ROWS, create_sample


def rewrite_sample(kind, layout, directory, mutate):
    """Apply `mutate(codes, columns)` to a sample's batch, and write them without validation."""
    row_source = open_dataset_file(create_sample(kind, directory)[0]).open_row_source()
    batch = Batch.concatenate(list(row_source.iter_batches()))
    codes, columns = batch.codes.copy(), batch.columns
    mutate(codes, columns)
    batch = Batch.from_columns(codes, columns, len(batch.labels))
    write_dataset_file(directory / "invalid", layout, row_source.metadata, [batch], overwrite=False, threads=1)
    return directory / "invalid"


def make_cell_setter(position, value):
    def mutate(codes, columns):
        values = columns[position].to_pylist()
        values[5] = values[4] if value == "duplicate" else value
        columns[position] = pa.array(values, columns[position].type)

    return mutate


def raises_corrupt_file(path, message):
    return pytest.raises(bp.CorruptFileError, match=f"^{re.escape(str(path))} is corrupt: .*{message}")


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (make_cell_setter(1, np.nan), "label is missing"),
        (make_cell_setter(1, np.inf), "infinite"),
        (make_cell_setter(0, "duplicate"), "out of order"),
    ],
)
def test_query_rejects_invalid_label_or_id_with_path(tmp_path, layout, mutate, message):
    path = rewrite_sample("ercp", layout, tmp_path, mutate)
    with raises_corrupt_file(path, message), bp.open(path) as ds:
        _ = ds.predict(QUERY_ROWS), ds.ids


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
def test_verify_detects_duplicate_id(tmp_path, layout):
    path = rewrite_sample("keyed", layout, tmp_path, make_cell_setter(0, "duplicate"))
    with raises_corrupt_file(path, "duplicate id"):
        bp.verify(path)


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_search_rejects_nonzero_padding_bits(tmp_path, layout):
    path = rewrite_sample("keyed", layout, tmp_path, lambda codes, columns: codes.fill(255))
    with raises_corrupt_file(path, "nonzero padding bits"):
        bp.open(path).search(np.zeros(1, np.uint8))


@pytest.mark.parametrize("kind", ["mapped", "archive", "hdf5"])
@pytest.mark.parametrize("key", ["description", "schema"])
def test_open_error_includes_path(tmp_path, kind, key):
    path, _ = create_sample(kind, tmp_path)
    components, assemble = disassemble_file(path)
    (mutated_path := tmp_path / "mutated").write_bytes(
        assemble(components | {key: PackedRecord([0]) if kind != "hdf5" else 0})
    )
    with raises_corrupt_file(mutated_path, key):
        bp.open(mutated_path)


@pytest.mark.parametrize("key", ["rows", "metadata"])
def test_deeply_nested_manifest_is_rejected(tmp_path, key):
    components, assemble = disassemble_file(create_sample("archive", tmp_path)[0])
    manifest = msgpack.packb({"layout": "archive", "description": components["description"] | {key: {"a": "nest"}}})
    manifest = manifest.replace(msgpack.packb("nest"), b"\x91" * 1010 + b"\0")
    (mutated_path := tmp_path / "mutated").write_bytes(
        assemble(components, struct.pack("<I", len(manifest)) + zlib.compress(manifest, 9, -15))
    )
    with raises_corrupt_file(mutated_path, ""):
        bp.open(mutated_path)


def test_non_json_metadata_is_rejected(tmp_path):
    components, assemble = disassemble_file(create_sample("archive", tmp_path)[0])
    components["description"]["metadata"] = {"note": b"bytes"}
    (mutated_path := tmp_path / "mutated").write_bytes(assemble(components))
    with raises_corrupt_file(mutated_path, "description"):
        bp.open(mutated_path)


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5"])
@pytest.mark.parametrize("name", ["seen", "born"])
def test_maximum_temporal_value_is_readable(tmp_path, layout, name):
    def mutate(codes, columns):
        position = {"seen": 3, "born": 4}[name]
        tick_dtype = np.dtype(f"i{columns[position].type.byte_width}")
        columns[position] = pa.array(np.full(len(codes), np.iinfo(tick_dtype).max, tick_dtype)).view(
            columns[position].type
        )

    path = rewrite_sample("keyed", layout, tmp_path, mutate)
    with bp.open(path) as ds:
        assert len(ds.kept) == len(ds)
