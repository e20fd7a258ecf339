import dataclasses
import threading
from concurrent.futures import CancelledError

import numpy as np
import pyarrow as pa
import pytest

from bpformat import container
from bpformat.container import Section, Snapshot
from bpformat.core.batch import Batch
from bpformat.errors import CorruptFileError, InputError
from bpformat.forest.structure import LEAF
from bpformat.layouts.archive.chunks import compute_rows_per_chunk
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.file import read_archive, write_archive
from bpformat.layouts.archive.integers import code_words
from spec.reference_reader import archive as reference
from tests.forest.arbitrary import make_arbitrary_forest, make_arbitrary_matrix
from tests.layouts.archive.samples import (
    assert_round_trip,
    build_dataset,
    count_section_bytes,
    generate_full_forest,
    read_rows,
)

ROWS_PER_CHUNK = 65_536


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.bitpaths"


def build_small_dataset(row_count=60):
    rng = np.random.default_rng(4)
    labels = pa.array(rng.choice(["no", "yes"], row_count), pa.large_string())
    kept = pa.array(rng.normal(size=row_count).round(1), mask=rng.random(row_count) < 0.2)
    ids = pa.array([f"row {index}" for index in range(row_count)], pa.large_string())
    return build_dataset(
        make_arbitrary_forest(rng), make_arbitrary_matrix(rng, row_count), [labels], kept=[kept], ids=ids
    )


def build_long_dataset(row_count):
    rng = np.random.default_rng(0)
    feature_matrix = rng.random((row_count, 2))
    return build_dataset(
        generate_full_forest(rng, 3, 3, 2), feature_matrix, [pa.array(feature_matrix[:, 0].round(1))], "regression"
    )


def rewrite_manifest(path, mutate):
    """Apply `mutate` to the manifest, with sections as bytes, and write the result with valid checksums."""

    def convert_values(value, value_type, convert):
        if isinstance(value, dict):
            return {key: convert_values(item, value_type, convert) for key, item in value.items()}
        if isinstance(value, list):
            return [convert_values(item, value_type, convert) for item in value]
        return convert(value) if isinstance(value, value_type) else value

    with Snapshot(path) as snapshot:
        manifest = convert_values(snapshot.manifest, Section, lambda section: snapshot.read(section).tobytes())
    mutate(manifest)
    with container.create_container(path, overwrite=True, growable=False) as writer:
        sections = {}
        writer.commit(convert_values(manifest, bytes, lambda data: sections.setdefault(data, writer.add_section(data))))


def test_metadata_and_rows_round_trip(path):
    metadata, batch = build_small_dataset()
    metadata = dataclasses.replace(metadata, k=3, metadata={"source": "generated"})
    assert_round_trip(path, metadata, batch)
    with Snapshot(path) as snapshot:
        row_source = read_archive(snapshot)
        assert row_source.row_count == len(batch)
        assert row_source.metadata.model.fingerprint == metadata.model.fingerprint
        assert dataclasses.replace(row_source.metadata, model=metadata.model) == metadata
        assert np.array_equal(row_source.segments[0].index.take_row_codes(np.arange(len(batch))), batch.codes)


def test_archive_without_rows_labels_or_splits_is_supported(path):
    write_archive(path, build_small_dataset()[0], [])
    with Snapshot(path) as snapshot:
        assert list(read_archive(snapshot).iter_batches()) == []
    assert_round_trip(path, *build_dataset(generate_full_forest(np.random.default_rng(0), 2, 0, 3), np.zeros((700, 3))))


def test_bytes_depend_on_neither_threads_nor_batches(path, tmp_path):
    metadata, batch = build_long_dataset(3 * ROWS_PER_CHUNK + 1)
    write_archive(path, metadata, [batch], threads=1)
    write_archive(
        tmp_path / "other", metadata, (batch[start : start + 9973] for start in range(0, len(batch), 9973)), threads=3
    )
    assert path.read_bytes() == (tmp_path / "other").read_bytes()
    decoded = read_rows(path, threads=3)
    assert np.array_equal(decoded.codes, batch.codes)
    assert decoded.columns == batch.columns


@pytest.mark.parametrize("task", ["text", "integers", "floats", "regression"])
def test_reference_reader_agrees_across_chunks(path, task):
    rng = np.random.default_rng(0)
    # Wide rows make chunks short, and repeated rows are quick to read.
    forest, feature_matrix = generate_full_forest(rng, 3, 3, 2), np.repeat(rng.random((22, 2)), 50, axis=0)
    leaf_values = {"column": LEAF, "test": 0, "missing_right": False}
    nodes = {
        name: np.pad(getattr(forest, name), (0, 4093), constant_values=value) for name, value in leaf_values.items()
    }
    forest = dataclasses.replace(forest, depth=64, node_numbers=None, **nodes)
    values = (feature_matrix[:, 0] * 9 - 4).round()
    labels = {"text": pa.array(values.astype(str), pa.large_string()), "integers": pa.array(values.astype(int))}
    labels, task = labels.get(task, pa.array(values + 0.5)), task if task == "regression" else "classification"
    metadata, batch = build_dataset(forest, feature_matrix, [labels], task)
    assert compute_rows_per_chunk(metadata) == 1024
    write_archive(path, metadata, [batch])
    with Snapshot(path) as snapshot:
        reader, codes = reference.CodeReader(reference.read_forest(snapshot.read(snapshot.manifest["forest"]))), []
        for chunk, chunk_labels in zip(snapshot.manifest["chunks"], [labels[:1024], labels[1024:]], strict=True):
            [decoded_labels] = reference.read_columns(
                snapshot.read(chunk["labels"]), [metadata.targets[0].type], len(chunk_labels)
            )
            assert decoded_labels == chunk_labels.to_pylist()
            hints = reference.compute_hints(decoded_labels, labels[:1024].to_pylist(), task, metadata.targets[0].type)
            codes += reader.read_chunk(snapshot.read(chunk["codes"]), hints)
    assert [int(code, 2) for code in codes] == [int.from_bytes(code, "big") for code in batch.codes]


def test_automatic_ids_take_few_bytes(path):
    metadata, batch = build_long_dataset(20_000)
    assert_round_trip(path, metadata, Batch(batch.codes, pa.array(np.arange(5, 20_005)), batch.labels))
    with Snapshot(path) as snapshot:
        assert snapshot.manifest["chunks"][0]["ids"] == 5
    ids = pa.array(np.delete(np.arange(20_003), [0, 77, 9000]))
    assert_round_trip(path, metadata, Batch(batch.codes, ids, batch.labels))
    assert count_section_bytes(path, "ids") < 60


def test_rejected_code_leaves_no_file(path):
    metadata, batch = build_long_dataset(ROWS_PER_CHUNK + 5)
    batch.codes[-1, -1] |= 1
    with pytest.raises(InputError, match="The forest cannot produce the code"):
        write_archive(path, metadata, [batch])
    assert not list(path.parent.iterdir())


def test_opening_decodes_no_rows(path):
    metadata, batch = build_small_dataset()
    write_archive(path, metadata, [batch])
    rewrite_manifest(path, lambda manifest: manifest["chunks"][0].update(codes=b"nonsense"))
    with Snapshot(path) as snapshot:
        row_source = read_archive(snapshot)
        with pytest.raises(CorruptFileError):
            row_source.verify()


def declare_row_count(row_count, copies=1):
    def mutate(manifest):
        manifest["description"]["rows"] = row_count
        manifest["chunks"] *= copies

    return mutate


def replace_sections(**sections):
    return lambda manifest: manifest["chunks"][0].update(sections)


@pytest.mark.parametrize(
    "mutate",
    [
        *(declare_row_count(row_count) for row_count in (0, 59, 61, ROWS_PER_CHUNK, 2**40, 2**62)),
        declare_row_count(1000 * ROWS_PER_CHUNK, copies=1000),
        *(
            replace_sections(**{name: value})
            for name in ("ids", "labels", "kept", "codes")
            for value in (0, b"", "x", None)
        ),
        replace_sections(extra=b"x"),
        lambda manifest: manifest["chunks"][0].pop("kept"),
        lambda manifest: manifest["chunks"][0].update(codes=manifest["chunks"][0]["codes"] + b"\0"),
        *(lambda manifest, value=value: manifest.update(chunks=value) for value in (None, 3, [3], [[]], "ab", {})),
        lambda manifest: manifest.update(forest=b""),
        lambda manifest: manifest.pop("forest"),
    ],
)
def test_manifest_inconsistent_with_sections_is_rejected(path, mutate):
    metadata, batch = build_small_dataset()
    write_archive(path, metadata, [batch])
    rewrite_manifest(path, mutate)
    with pytest.raises(CorruptFileError):
        read_rows(path)


def test_corrupted_codes_are_detected_despite_valid_checksums(path):
    metadata, batch = build_small_dataset()
    write_archive(path, metadata, [batch])
    original = path.read_bytes()
    for offset in range(count_section_bytes(path, "codes")):

        def mutate(manifest, offset=offset):
            data = bytearray(manifest["chunks"][0]["codes"])
            data[offset] ^= 0x10
            manifest["chunks"][0]["codes"] = bytes(data)

        path.write_bytes(original)
        rewrite_manifest(path, mutate)
        with pytest.raises(CorruptFileError):
            read_rows(path)


def test_cancelled_coder_raises():
    cancel_event = threading.Event()
    cancel_event.set()
    with pytest.raises(CancelledError):
        code_words(ArithmeticCoder(None, cancel_event), np.arange(9))
