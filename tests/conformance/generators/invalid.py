"""The invalid golden files: valid files with one defect each. Checksums are valid unless they are the defect."""

import struct
import tempfile
import zlib
from pathlib import Path

import h5py
import msgpack

import bpformat as bp
from spec.reference_reader.container import Container
from tests.conformance.generators.container_edits import edit_container, flip_bit, pack_record
from tests.conformance.generators.dataset_config import SUFFIXES
from tests.conformance.generators.valid import build_tiny_dataset


def iter_invalid_containers(mapped, archive):
    fixed, growable = Container(archive), Container(mapped)
    codes, schema = fixed.manifest["chunks"][0]["codes"], fixed.manifest["schema"]
    schema_data, archive_codes = fixed.read_section(schema), fixed.read_section(codes)
    mapped_codes = growable.read_section(growable.manifest["segments"][0]["codes"])
    overlapping_section = schema._replace(length=1, checksum=zlib.crc32(schema_data[:1]))
    depth, arrays = growable.read_record(growable.manifest["forest"])
    invalid_forest = pack_record([depth, arrays | {"column": struct.pack("<i", 2) + arrays["column"][4:]}])
    yield "newer-version", edit_container(archive, version=2)
    yield "newer-reader-flag", edit_container(archive, reader_flags=1 << 31)
    yield "newer-reader-flag-mapped", edit_container(mapped, reader_flags=1)
    yield "newer-layout", edit_container(archive, {"layout": "archive2"})
    yield "empty", b""
    yield "wrong-magic", flip_bit(archive, 1)
    yield "version-zero", edit_container(archive, version=0)
    yield "truncated", archive[:-1]
    yield "tail-on-a-fixed-file", archive + b"\0"
    yield "damaged-record", flip_bit(archive, 12)
    yield "damaged-manifest", flip_bit(archive, len(archive) - 9)
    yield "damaged-section", flip_bit(archive, codes.offset)
    yield "overlapping-sections", edit_container(archive, {"spare": overlapping_section})
    yield "record-past-the-limit", edit_container(archive, {"schema": b"\xff" * 4 + schema_data[4:]})
    yield "depth-past-the-limit", edit_container(archive, {"description.depth": 65})
    yield "other-forest-described", edit_container(archive, {"description.trees": 3})
    yield "unknown-metric", edit_container(archive, {"description.metric": "cosine"})
    yield "too-few-chunks", edit_container(archive, {"description.rows": 70_000, "description.next_id": 70_000})
    yield "id-past-next-id", edit_container(archive, {"description.next_id": 3})
    yield "short-stream", edit_container(archive, {"chunks.0.codes": archive_codes[:-1]})
    yield "long-stream", edit_container(archive, {"chunks.0.codes": archive_codes + b"\0"})
    yield "split-on-no-column", edit_container(mapped, {"forest": invalid_forest})
    yield "row-twice-in-the-index", edit_container(mapped, {"segments.0.index.rows": struct.pack("<4I", 0, 2, 1, 2)})
    yield "ill-formed-code", edit_container(mapped, {"segments.0.codes": b"\x40" + mapped_codes[1:]})


def iter_invalid_ptrees(data):
    def replace_keys(**keys):
        checksummed_bytes = msgpack.packb(msgpack.unpackb(data) | keys)[:-4]
        return checksummed_bytes + struct.pack("<I", zlib.crc32(checksummed_bytes))

    yield "newer-version", replace_keys(version=2)
    yield "truncated", data[:-1]
    yield "damaged-body", flip_bit(data, len(data) - 20)
    yield "counts-do-not-add-up", replace_keys(rows=5)


def iter_invalid_hdf5_files(path):
    data = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs.modify("version", 2)
    yield "newer-version", path.read_bytes()
    yield "truncated", data[:1000]
    path.write_bytes(data)
    with h5py.File(path, "r+") as file:
        file["codes"][0] = file["codes"][1]
    yield "edited-code", path.read_bytes()


def generate_invalid(stem, rng):
    config, rows = build_tiny_dataset()
    with tempfile.TemporaryDirectory() as directory:
        paths = {layout: Path(directory, f"tiny{SUFFIXES[layout]}") for layout in ("mapped", "archive", "hdf5")}
        for layout, path in paths.items():
            config.write_file(path, rows, layout)
        tree_path = Path(directory, "tiny.ptree")
        bp.ProbabilityTree.fit(config.build_table(rows)).save(tree_path)
        variants_by_suffix = {
            ".bitpaths": iter_invalid_containers(paths["mapped"].read_bytes(), paths["archive"].read_bytes()),
            ".ptree": iter_invalid_ptrees(tree_path.read_bytes()),
            ".h5": iter_invalid_hdf5_files(paths["hdf5"]),
        }
        files = {name + suffix: data for suffix, variants in variants_by_suffix.items() for name, data in variants}
    stem.mkdir()
    errors = []
    for name, data in files.items():
        (stem / name).write_bytes(data)
        errors.append(
            [f"{stem.name}/{name}", "UnsupportedVersionError" if name.startswith("newer") else "CorruptFileError"]
        )
    return {"errors": errors}
