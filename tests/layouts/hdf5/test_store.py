"""Reading HDF5 files that are corrupt or were edited by other programs."""

import h5py
import numpy as np
import pytest

import bpformat as bp
from bpformat.layouts.hdf5 import arrays
from tests.layouts.hdf5.samples import read_contents, rewrite_hdf5_file, write_sample


@pytest.fixture
def path(tmp_path):
    return write_sample(tmp_path / "a.ercp.h5")


def test_modified_byte_is_rejected_or_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 256)  # So that some datasets have a chunk index.
    path = write_sample(tmp_path / "a.ercp.h5")
    original, expected, rng, rejection_count = path.read_bytes(), read_contents(path), np.random.default_rng(0), 0
    for offset in rng.choice(len(original), 150, replace=False):
        changed = bytearray(original)
        changed[offset] ^= rng.integers(1, 256)
        (corrupt_path := tmp_path / str(offset)).write_bytes(changed)
        try:
            assert read_contents(corrupt_path) == expected
            bp.verify(corrupt_path)
        except bp.CorruptFileError:
            rejection_count += 1
    assert rejection_count > 75


def test_truncated_file_is_rejected(path, tmp_path):
    original = path.read_bytes()
    for length in [*range(0, len(original), 97), 8, 9, len(original) - 1]:
        (corrupt_path := tmp_path / str(length)).write_bytes(original[:length])
        with pytest.raises(bp.CorruptFileError):
            bp.open(corrupt_path)


@pytest.mark.parametrize("name", ["codes", "ids", "labels", "kept/note", "missing/note", "forest/cuts", "schema"])
def test_value_edited_with_h5py_is_detected(path, name):
    with h5py.File(path, "r+") as file:
        values = file[name][:]
        values.view(np.uint8).flat[0] ^= 1
        file[name][:] = values
    for operation in read_contents, bp.verify:
        with pytest.raises(bp.CorruptFileError, match="checksum"):
            operation(path)


def test_edited_manifest_is_detected(path):
    with h5py.File(path, "r+") as file:
        file["manifest"][0] = file["manifest"][0].replace(b'"metric":"ercp"', b'"metric":"leaf"')
    with pytest.raises(bp.CorruptFileError, match="checksum"):
        bp.open(path)


def test_extra_objects_and_rechunking_do_not_affect_contents(path):
    expected = read_contents(path)
    with h5py.File(path, "r+") as file:
        file["custom"], file.attrs["custom"], codes = [1, 2], "text", file.pop("codes")[:]
        file.create_dataset("codes", data=codes, chunks=(7, 1), compression=9)
    bp.verify(path)
    assert read_contents(path) == expected


def test_foreign_hdf5_file_error_names_cause(tmp_path):
    with h5py.File(tmp_path / "custom.h5", "w") as file:
        file["codes"], file.attrs["format"] = [1, 2], [1.5, 2]
    with pytest.raises(bp.CorruptFileError, match=r"custom\.h5 is an HDF5 file, but not one that bpformat wrote"):
        bp.open(tmp_path / "custom.h5")


def test_newer_version_or_layout_error_advises_upgrade(path):
    rewrite_hdf5_file(path, edit=lambda manifest: manifest.update(layout="future"))
    with pytest.raises(bp.UnsupportedVersionError, match="upgrade"):
        bp.open(path)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 2
        del file["manifest"]
    with pytest.raises(bp.UnsupportedVersionError, match=r"version 2.*upgrade"):
        bp.open(path)


@pytest.mark.parametrize("variant", ["link", "group link", "soft link", "virtual", "external", "lzf", "shuffle"])
def test_links_external_storage_and_other_filters_are_rejected(path, tmp_path, variant):
    (other_path := tmp_path / "other.h5").write_bytes(path.read_bytes())
    with h5py.File(path, "r+") as file:
        name = "forest" if variant == "group link" else "codes"
        codes = file["codes"][:]
        file.move(name, "moved")
        if variant.endswith("link"):
            file[name] = h5py.SoftLink("moved") if variant == "soft link" else h5py.ExternalLink(other_path, name)
        elif variant == "virtual":
            layout = h5py.VirtualLayout(codes.shape, codes.dtype)
            layout[:] = h5py.VirtualSource(other_path, name, codes.shape, codes.dtype)
            file.create_virtual_dataset(name, layout)
        else:
            options = {"external": tmp_path / "raw", "compression": "lzf", "shuffle": True}
            option = "compression" if variant == "lzf" else variant
            file.create_dataset(name, data=codes, **{option: options[option]})
    with pytest.raises(bp.CorruptFileError, match=r"soft or external link|virtual or external storage|filter"):
        bp.open(path)


def test_shape_too_large_for_file_is_rejected(path):
    with h5py.File(path, "r+") as file:
        del file["codes"]
        file.create_dataset("codes", (1 << 40, 2), np.uint8, chunks=(1024, 2))
    with pytest.raises(bp.CorruptFileError, match="exceeds the limit"):
        bp.open(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("codes", lambda array: array[:, :1]),
        ("codes", lambda array: array.astype(np.int16)),
        ("ids", lambda array: array[::-1]),
        ("ids", lambda array: array + 1),
        ("labels", lambda array: array[1:]),
        ("labels", lambda array: np.full_like(array, b"\xff")),
        ("kept/note", lambda array: array.astype(float)),
        ("missing/note", lambda array: array + 2),
        ("forest/column", lambda array: array + 5),
        ("schema", lambda array: np.array([b"[" * 100_000])),
        ("ercp/indices", lambda array: array + 1),
        ("ercp/data", lambda array: np.tile(array, 2)),
        ("ercp/indptr", lambda array: array[:-1]),
        ("ercp/shape", lambda array: array + 1),
    ],
)
def test_inconsistent_contents_with_valid_checksums_are_rejected(path, name, change):
    with h5py.File(path) as file:
        array = file[name][:]
    rewrite_hdf5_file(path, {name: array})
    bp.verify(path)
    rewrite_hdf5_file(path, {name: np.ascontiguousarray(change(array))})
    with pytest.raises(bp.CorruptFileError):
        bp.verify(path)


@pytest.mark.parametrize("record", [None, [], {"block": 0}, {"checksums": []}, {"shape": [60]}, {"checksums": 3}])
def test_malformed_array_record_is_rejected(path, record):
    def edit(manifest):
        array_records = manifest["arrays"]
        array_records["codes"] = array_records["codes"] | record if isinstance(record, dict) else record

    rewrite_hdf5_file(path, edit=edit)
    with pytest.raises(bp.CorruptFileError):
        bp.open(path)
