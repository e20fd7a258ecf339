"""An HDF5 file as a store of named arrays, with a format version and a checksummed manifest that lists them."""

import contextlib
import hashlib
import json
import math
import weakref
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike

from bpformat._utils.atomic_write import atomic_write
from bpformat._utils.limits import MAX_MANIFEST_BYTES, compute_min_packed_bytes
from bpformat._utils.mapped_file import MappedFile
from bpformat._utils.storage.mapped_object import MappedObject
from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import CorruptFileError, Error, InputError, UnsupportedVersionError, check_integrity, parse_as
from bpformat.layouts.hdf5.arrays import (
    ArrayReader,
    ArrayWriter,
    make_string_array,
    open_safe_dataset,
    translate_h5py_errors,
)
from bpformat.typing import Record, StrPath

VERSION = 1
EXTENSIONS_VERSION = 3
"""The version of a file with lossless columns, missing labels, a matrix rule or a blend. Version 2 is unused."""

_FORMAT_NAME = b"bpformat"
_LIBVER_BOUNDS = ("v110", "v110")  # The oldest version in which HDF5 checksums its structures, including chunk indexes.


@contextlib.contextmanager
def create_store(path: StrPath, *, overwrite: bool, threads: int | None) -> Iterator["Hdf5Writer"]:
    """Yield a writer whose file is atomically renamed to `path` unless the block raises."""
    # Metadata is not allocated ahead, and names are linked last, so a reader by URL finds both at the end of the file.
    with (
        atomic_write(path, overwrite=overwrite) as file,
        h5py.File(file, "w", libver=_LIBVER_BOUNDS, meta_block_size=0) as root,
    ):
        yield Hdf5Writer(root, threads)


class Hdf5Writer:
    def __init__(self, root: h5py.File, threads: int | None) -> None:
        self._root, self._threads = root, threads
        self._arrays: dict[str, ArrayWriter] = {}

    def create_array(self, name: str, dtype: DTypeLike, *row_shape: int) -> ArrayWriter:
        self._arrays[name] = ArrayWriter(self._root, name, np.zeros((0, *row_shape), dtype), self._threads)
        return self._arrays[name]

    def write_array(self, name: str, array: np.ndarray) -> None:
        array = array.view(np.uint8) if array.dtype == bool else array
        self.create_array(name, array.dtype, *array.shape[1:]).append_rows(array)

    def write_json(self, name: str, record: object) -> None:
        self.write_array(name, make_string_array(_format_json(record)))

    def commit(self, manifest: Record, version: int = VERSION) -> None:
        """Finish every array, then write `manifest` with the array records added."""
        text = _format_json(manifest | {"arrays": {name: array.finish() for name, array in self._arrays.items()}})
        if len(text) > MAX_MANIFEST_BYTES:
            raise InputError(
                f"A manifest of {len(text)} bytes exceeds the limit of {MAX_MANIFEST_BYTES} bytes; store less data."
            )
        self.write_array("manifest", make_string_array(text))
        self._arrays["manifest"].finish()
        for array in self._arrays.values():
            array.link()
        checksum = hashlib.sha256(text.encode()).hexdigest()
        self._root.attrs.update(format=np.bytes_(_FORMAT_NAME), version=np.int32(version), checksum=np.bytes_(checksum))


class Hdf5Reader:
    """Reads the arrays that the manifest lists. The constructor reads only the manifest."""

    def __init__(self, mapped_file: MappedFile | MappedObject) -> None:
        # Given a path, HDF5 would lock the file and share its cache with other handles. A memory map avoids both.
        self._mapped_file, self.path, self.size = mapped_file, mapped_file.path, mapped_file.size
        stream = mapped_file.open_stream()
        with translate_h5py_errors("the HDF5 structure"):
            self._root = h5py.File(stream, "r", rdcc_nbytes=0)
        # Close at exit at the latest, while the interpreter can still serve HDF5's calls to the memory map.
        self._finalizer = weakref.finalize(self, self._root.close)
        try:
            self.manifest, self.manifest_checksum = self._read_manifest()
            with parse_as("manifest"):
                self.array_records = dict(self.manifest["arrays"])
        except BaseException:
            self.close()
            raise

    def verify_checksums(self) -> None:
        for name in self.array_records:
            self.open_array(name).verify()

    def is_intact(self, may_be_edited: bool) -> bool:
        """Return whether the map still has this content. A new reader bypasses HDF5's metadata cache."""
        try:
            with contextlib.closing(Hdf5Reader(self._mapped_file)) as reader:
                if may_be_edited and reader.manifest_checksum == self.manifest_checksum:
                    reader.verify_checksums()
                return reader.manifest_checksum == self.manifest_checksum
        except Error:
            return False

    def close(self) -> None:
        self._finalizer()

    def has_array(self, name: str) -> bool:
        return name in self.array_records

    def open_array(self, name: str) -> ArrayReader:
        check_integrity(self.has_array(name), f"dataset {name!r} is missing")
        return ArrayReader(self._root, name, self.array_records[name])

    def measure_array(self, name: str) -> int:
        """Return the stored size of an array in bytes."""
        record = self.array_records[name]
        if isinstance(record, dict) and is_integer_in_range(size := record.get("bytes"), 0, self.size):
            return size
        with translate_h5py_errors(f"dataset {name!r}"):
            return open_safe_dataset(self._root, name).id.get_storage_size()

    def read_group(self, group_name: str) -> dict[str, np.ndarray]:
        """Read every array in a group."""
        prefix = f"{group_name}/"
        names = [name for name in self.array_records if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.open_array(name).read_all() for name in names}

    def read_json(self, name: str) -> object:
        array = self.open_array(name)
        self._check_json_size(name, math.prod(array.shape) * array.dtype.itemsize)
        return _parse_json(array.read_all(), name)

    def _check_json_size(self, name: str, size: int) -> None:
        check_integrity(
            compute_min_packed_bytes(size) <= self.size,
            f"declared size {size} of dataset {name!r} exceeds the limit for a file of {self.size} bytes",
        )

    def _read_manifest(self) -> tuple[Record, str]:
        """Check the format and the version, and return the manifest and its checksum."""
        with translate_h5py_errors("the manifest"):
            attributes = self._root.attrs
            if "format" not in attributes or not np.array_equal(attributes["format"], _FORMAT_NAME):
                raise CorruptFileError(
                    "if it contains a table, compress it",
                    path=self.path,
                    summary="is an HDF5 file, but not one that bpformat wrote",
                )
            if (version := int(attributes["version"])) > VERSION and version != EXTENSIONS_VERSION:
                raise UnsupportedVersionError(
                    f"layout version {version}, expected {VERSION} or {EXTENSIONS_VERSION}", path=self.path
                )
            check_integrity(version >= VERSION, f"invalid layout version {version}, expected {VERSION}")
            dataset = open_safe_dataset(self._root, "manifest")
            check_integrity(
                dataset.nbytes <= MAX_MANIFEST_BYTES,
                f"manifest size {dataset.nbytes} exceeds the limit of {MAX_MANIFEST_BYTES} bytes",
            )
            self._check_json_size("manifest", dataset.nbytes)
            text = dataset[:]
            checksum = hashlib.sha256(text).hexdigest()
            check_integrity(attributes["checksum"] == checksum.encode(), "manifest checksum mismatch")
        return _parse_json(text, "manifest"), checksum


def _format_json(record: object) -> str:
    return json.dumps(record, separators=(",", ":"), default=np.generic.item)


def _parse_json(text: np.ndarray, name: str) -> Any:
    with translate_h5py_errors(f"dataset {name!r}"):
        return json.loads(text.tobytes().decode())
