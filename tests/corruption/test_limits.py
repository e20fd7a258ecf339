"""Decompression bombs and oversized declared counts are rejected by a process with a low memory limit."""

import json
import lzma
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest

import bpformat as bp
from bpformat import container
from bpformat._utils import limits
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.integers import code_counts
from tests.corruption.mutations import PackedRecord, RawSection, disassemble_file
from tests.corruption.samples import create_sample
from tests.layouts.hdf5.samples import rewrite_hdf5_file

READER_SCRIPT = """
import json, resource, sys
from pathlib import Path
import bpformat as bp

def try_open(path):
    try:
        instance = bp.open(path, threads=1)
        instance.codes() if isinstance(instance, bp.Dataset) else instance.sample(1)
    except bp.CorruptFileError as error:
        return str(error)
    return "accepted"

directory = Path(sys.argv[1])
assert {try_open(directory / kind) for kind in sys.argv[2:]} == {"accepted"}  # Loads the libraries and the kernels.
memory_limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
print(json.dumps({path.stem: try_open(path) for path in directory.glob("*.bomb")}))
"""
KINDS = ("mapped", "archive", "hdf5", "exact")


def pack_repeated_byte(prefix, byte, megabytes, declared_size=None):
    """Pack `prefix` followed by `megabytes` MiB of `byte`, without materializing the inflated data."""
    deflater = zlib.compressobj(9, wbits=-15)
    deflated_prefix = deflater.compress(prefix) + deflater.flush(zlib.Z_FULL_FLUSH)
    deflated_block = deflater.compress(byte * (1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    size = len(prefix) + (megabytes << 20) if declared_size is None else declared_size
    return size.to_bytes(4, "little") + deflated_prefix + deflated_block * megabytes + deflater.flush()


def pack_empty_lists(megabytes):
    return pack_repeated_byte(b"\xdd" + (megabytes << 20).to_bytes(4, "big"), b"\x90", megabytes)


def compress_zeros(megabytes):
    block = lzma.compress(bytes(1 << 20), lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 0, "pb": 0}])
    return block[:-1] * megabytes + b"\0"


def encode_forest_counts(*counts):
    code_counts(coder := ArithmeticCoder(), *counts)
    return RawSection([coder.finish()])


def build_leaf_only_forest(tree_count):
    zeros = {"test": bytes(4 * tree_count), "missing_right": bytes(tree_count), "cuts": b"", "cut_starts": bytes(48)}
    return PackedRecord([[3, {"column": b"\xff" * 4 * tree_count, **zeros}]])


def iter_bombs(directory):
    """Yield the name, the bytes and the expected error substring of each file."""
    for kind in "mapped", "archive", "hdf5":
        components, assemble = disassemble_file(directory / kind)
        invalid_values = {
            "trees": limits.MAX_TREES + 1,
            "depth": limits.MAX_DEPTH + 1,
            "features": limits.MAX_COLUMNS + 1,
        }
        for name, value in invalid_values.items():
            yield (
                f"{kind} {name}",
                assemble(components | {"description": components["description"] | {name: value}}),
                f"key '{name}' must be",
            )
        description = components["description"] | {"rows": 1 << 40, "next_id": 1 << 40}
        yield f"{kind} rows", assemble(components | {"description": description}), "shape" if kind == "hdf5" else "rows"

    components, assemble = disassemble_file(directory / "mapped")
    yield "long manifest", assemble(components, pack_repeated_byte(b"", b"\0", 65)), "exceeds the limit"
    yield "manifest of lists", assemble(components, pack_empty_lists(60)), "exceeds the limit"
    yield (
        "schema of lists",
        assemble(components | {"schema": RawSection([pack_empty_lists(1000)])}),
        "exceeds the limit",
    )
    yield (
        "maximum list count",
        assemble(components | {"schema": RawSection([pack_empty_lists(2)])}),
        "schema is malformed",
    )
    yield (
        "long forest",
        assemble(components | {"forest": RawSection([pack_repeated_byte(b"", b"\0", 2049)])}),
        "exceeds the limit",
    )
    yield (
        "understated forest",
        assemble(components | {"forest": RawSection([pack_repeated_byte(b"", b"\0", 1000, 9)])}),
        "does not inflate",
    )
    yield (
        "many trees",
        assemble(components | {"forest": build_leaf_only_forest(limits.MAX_TREES + 1)}),
        "at most 65536 trees",
    )
    yield (
        "deep trees",
        assemble(components | {"forest": PackedRecord([[1 << 40, build_leaf_only_forest(2)[0][1]]])}),
        "depth must be from",
    )
    yield (
        "long segment",
        assemble(components | {"segments": [components["segments"][0] | {"rows": 1 << 24}]}),
        f"its {1 << 24} rows",
    )

    components, assemble = disassemble_file(directory / "archive")
    yield (
        "many nodes",
        assemble(components | {"forest": encode_forest_counts(3, 0, limits.MAX_NODES, 5, 0, 0, 0)}),
        "declares counts that need",
    )
    (chunk,) = components["chunks"]
    stream = skip_text(chunk["ids"][0])
    for megabytes, message in (2049, "exceeds the limit"), (2000, "do not sum to the text size"):
        chunks = [chunk | {"ids": RawSection([compress_zeros(megabytes) + stream])}]
        yield f"{megabytes} MB of text", assemble(components | {"chunks": chunks}), message

    components, assemble = disassemble_file(directory / "exact")
    yield "tree of lists", assemble(components | {"body": pack_empty_lists(1000)}), "exceeds the limit"
    yield "tree of many rows", assemble(components | {"rows": 1 << 50}), "sum to the row count"

    for name in "manifest", "schema":
        (path := directory / "edited").write_bytes((directory / "hdf5").read_bytes())
        text = np.array([b"[" + b"[]," * (1 << 22) + b"0]"])
        rewrite_hdf5_file(path, {} if name == "manifest" else {name: text})
        with h5py.File(path) as source, h5py.File(directory / "deflated", "w") as destination:
            destination.attrs.update(source.attrs)
            for key in set(source) - {name}:
                source.copy(key, destination)
            destination.create_dataset(name, data=text, compression=1)
        yield f"JSON {name} of lists", (directory / "deflated").read_bytes(), "exceeds the limit"


def skip_text(data):
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2}])
    decompressor.decompress(data)
    return decompressor.unused_data


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_bombs_are_rejected_within_memory_limit(tmp_path):
    for kind in KINDS:
        create_sample(kind, tmp_path)
    expected = {}
    for name, data, message in iter_bombs(tmp_path):
        assert len(data) < 3 << 20
        (tmp_path / f"{name}.bomb").write_bytes(data)
        expected[name] = message
    child = subprocess.run(
        [sys.executable, "-c", READER_SCRIPT, tmp_path, *KINDS], capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stderr
    outcomes = json.loads(child.stdout)
    reasons = {name: outcomes[name].partition(": ")[2] for name in expected}
    assert {name: outcomes[name] for name in expected if expected[name] not in reasons[name]} == {}


def test_highly_compressible_record_is_padded_and_round_trips():
    record = bytes(1 << 23)
    data = container.pack_record(record)
    assert 0 <= len(data) - limits.compute_min_packed_bytes(len(record)) < 16
    assert container.unpack_record(data) == record


@pytest.mark.parametrize("layout", ["archive", "hdf5"])
def test_large_compressible_metadata_round_trips(tmp_path, layout):
    metadata = {"note": "a" * (1 << 23)}
    bp.compress(np.eye(4), tmp_path / "a", layout=layout, trees=1, metadata=metadata).close()
    assert bp.open(tmp_path / "a").info()["metadata"] == metadata
