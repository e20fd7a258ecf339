"""HDF5 datasets that are written and read in blocks, with a CRC-32 per block."""

import contextlib
import math
import re
import zlib
from collections.abc import Iterator
from typing import Self

import h5py
import numpy as np
from h5py import h5d, h5l, h5z
from numpy.typing import DTypeLike

from bpformat._utils.arrays import split_range
from bpformat._utils.limits import MAX_UNPACKED_BYTES
from bpformat._utils.parallel import map_parallel
from bpformat._utils.storage.mapped_object import guard_stream_reads
from bpformat._utils.validation import is_integer_in_range
from bpformat.container.serialization import pad_deflate_stream
from bpformat.errors import CorruptFileError, check_integrity, parse_as
from bpformat.typing import Record

_BLOCK_BYTES = 1 << 18
_DEFLATE_LEVEL = 4
_ZLIB_HEADER_BYTES = 2
_MAX_DEFLATE_RATIO = 1032  # The upper bound of the deflate format.
_SUPPORTED_DTYPE_PATTERN = re.compile(r"\|[iu]1|<[iu][248]|<f[48]|\|S\d+")


def make_string_dtype(width: int) -> np.dtype:
    """Return a fixed-width string dtype: HDF5 neither compresses nor checksums the heap of variable-length strings."""
    return h5py.string_dtype("utf-8", max(1, width))


def make_string_array(text: str) -> np.ndarray:
    encoded = text.encode()
    return np.array([encoded], make_string_dtype(len(encoded)))


class ArrayWriter:
    """Appends rows to a dataset. Each block is one HDF5 chunk, deflated here so that threads can do it in parallel."""

    def __init__(self, root: h5py.File, name: str, empty_array: np.ndarray, threads: int | None) -> None:
        self._root, self._name, self._empty_array, self._threads = root, name, empty_array, threads
        row_bytes = empty_array.itemsize * math.prod(empty_array.shape[1:])
        self._rows_per_block = max(1, _BLOCK_BYTES // max(1, row_bytes))
        self._pending: list[np.ndarray] = []
        self._checksums: list[int] = []
        self._dataset: h5py.Dataset | None = None
        self.row_count = 0

    def append_rows(self, array: np.ndarray) -> None:
        self._pending.append(array)
        self.row_count += len(array)
        if self.row_count // self._rows_per_block > len(self._checksums):
            if self._dataset is None:
                self._dataset = self._create_dataset(self._rows_per_block, max_row_count=None)
            pending = self._concatenate_pending()
            split_index = len(pending) - self.row_count % self._rows_per_block
            self._write_blocks(self._dataset, pending[:split_index])
            self._pending = [pending[split_index:].copy()]

    def finish(self) -> Record:
        """Write the pending rows, and return the manifest record of the dataset."""
        if self._dataset is None:
            self._rows_per_block = max(1, self.row_count)
            self._dataset = self._create_dataset(self.row_count, max_row_count=self.row_count)
        self._write_blocks(self._dataset, self._concatenate_pending())
        return {
            "type": self._empty_array.dtype.str,
            "shape": list(self._dataset.shape),
            "block": self._rows_per_block,
            "checksums": self._checksums,
            "bytes": self._dataset.id.get_storage_size(),
        }

    def link(self) -> None:
        """Give the finished dataset its name."""
        *group_names, name = self._name.split("/")
        group = self._root
        for group_name in group_names:
            group = group.require_group(group_name)
        group[name] = self._dataset

    def _create_dataset(self, rows_per_chunk: int, max_row_count: int | None) -> h5py.Dataset:
        row_shape, dtype = self._empty_array.shape[1:], self._empty_array.dtype
        if rows_per_chunk * math.prod(row_shape) == 0:  # HDF5 does not allow empty chunks.
            return self._root.create_dataset(None, (self.row_count, *row_shape), dtype)
        return self._root.create_dataset(
            None,
            (self.row_count, *row_shape),
            dtype,
            chunks=(rows_per_chunk, *row_shape),
            maxshape=(max_row_count, *row_shape),
            compression=_DEFLATE_LEVEL,
        )

    def _concatenate_pending(self) -> np.ndarray:
        return np.ascontiguousarray(np.concatenate([self._empty_array, *self._pending]), self._empty_array.dtype)

    def _write_blocks(self, dataset: h5py.Dataset, array: np.ndarray) -> None:
        def compress_block(row_range: slice) -> tuple[int, bytes]:
            data = array[row_range].tobytes()
            chunk = zlib.compress(data.ljust(self._rows_per_block * array[:1].nbytes, b"\0"), _DEFLATE_LEVEL)
            zlib_header, stream = chunk[:_ZLIB_HEADER_BYTES], chunk[_ZLIB_HEADER_BYTES:]
            return zlib.crc32(data), zlib_header + pad_deflate_stream(stream, len(data))

        if len(dataset) != self.row_count:
            dataset.resize(self.row_count, axis=0)
        row_ranges = split_range(len(array), self._rows_per_block)
        for checksum, chunk in map_parallel(compress_block, row_ranges, self._threads):
            if array.size:
                chunk_offset = (len(self._checksums) * self._rows_per_block, *[0] * (array.ndim - 1))
                dataset.id.write_direct_chunk(chunk_offset, chunk)
            self._checksums.append(checksum)


class ArrayReader:
    """Reads a dataset sequentially, once. Each block is verified before any of its values is returned."""

    def __init__(self, root: h5py.File, name: str, record: Record) -> None:
        self.name = name
        with translate_h5py_errors(f"dataset {name!r}"):
            self._dataset = open_safe_dataset(root, name)
            self.dtype, self.shape = self._dataset.dtype, self._dataset.shape
        with parse_as(f"record of dataset {name!r}"):
            self._rows_per_block, self._checksums = record["block"], list(record["checksums"])
            matches_record = (
                [self.dtype.str, list(self.shape)] == [record["type"], record["shape"]]
                and is_integer_in_range(self._rows_per_block, 1)
                and len(self._checksums) == -(-self.shape[0] // self._rows_per_block)
            )
        check_integrity(matches_record, f"dataset {name!r} does not match its manifest record")
        self._next_block = 0
        self._buffer = np.zeros((0, *self.shape[1:]), self.dtype)

    def check_type(self, dtype: DTypeLike, *shape: int) -> Self:
        """Raise `CorruptFileError` unless the dataset has `dtype` and `shape`, and return this reader."""
        check_integrity(
            (self.dtype, self.shape) == (dtype, shape),
            f"dataset {self.name!r} has dtype {self.dtype} and shape {self.shape}, "
            f"expected {np.dtype(dtype)} and {shape}",
        )
        return self

    def read_rows(self, row_count: int) -> np.ndarray:
        """Return the next `row_count` rows."""
        chunks, available_count = [self._buffer], len(self._buffer)
        while available_count < row_count:
            chunks.append(self._read_block())
            available_count += len(chunks[-1])
        if len(chunks) == 1:
            array, self._buffer = self._buffer, self._buffer[row_count:]
        else:
            array = np.concatenate(chunks)
            self._buffer = array[row_count:].copy()
        return array[:row_count]

    def read_all(self) -> np.ndarray:
        return self.read_rows(self.shape[0])

    def verify(self) -> None:
        for _ in self._checksums:
            self._read_block()

    def _read_block(self) -> np.ndarray:
        block_index = self._next_block
        check_integrity(block_index < len(self._checksums), f"dataset {self.name!r} is too short")
        with translate_h5py_errors(f"dataset {self.name!r}"):
            block = self._dataset[block_index * self._rows_per_block : (block_index + 1) * self._rows_per_block]
        check_integrity(
            zlib.crc32(block) == self._checksums[block_index],
            f"checksum mismatch in block {block_index} of dataset {self.name!r}",
        )
        self._next_block += 1
        return block


def open_safe_dataset(root: h5py.File, name: str) -> h5py.Dataset:
    """Open a dataset, unless reading it would open another file, load a filter or use more memory than it can store."""
    path_components = name.encode().split(b"/")
    for depth in range(1, len(path_components) + 1):
        link = root.id.links.get_info(b"/".join(path_components[:depth]))
        check_integrity(link.type == h5l.TYPE_HARD, f"the path of dataset {name!r} has a soft or external link")
    dataset_id = h5d.open(root.id, name.encode())
    properties = dataset_id.get_create_plist()
    check_integrity(
        properties.get_layout() != h5d.VIRTUAL and not properties.get_external_count(),
        f"dataset {name!r} uses virtual or external storage",
    )
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    check_integrity(filters in ([], [h5z.FILTER_DEFLATE]), f"dataset {name!r} has a filter other than deflate")
    dataset = h5py.Dataset(dataset_id, readonly=True)
    check_integrity(
        dataset.shape and _SUPPORTED_DTYPE_PATTERN.fullmatch(dataset.dtype.str),
        f"dataset {name!r} is not an array of numbers or fixed-width strings",
    )
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    declared_bytes = max(dataset.nbytes, chunk_bytes)
    check_integrity(
        declared_bytes <= _MAX_DEFLATE_RATIO * root.id.get_filesize() and chunk_bytes <= MAX_UNPACKED_BYTES,
        f"declared size {declared_bytes} of dataset {name!r} exceeds the limit for this file",
    )
    return dataset


@contextlib.contextmanager
def translate_h5py_errors(component: str) -> Iterator[None]:
    """Convert the many built-in exceptions that h5py raises for a corrupt file to `CorruptFileError`."""
    try:
        with guard_stream_reads():
            yield
    except (OSError, RuntimeError, LookupError, TypeError, ValueError, OverflowError) as error:
        if getattr(error, "filename", None):  # A failed download. HDF5's own errors have no filename.
            raise
        raise CorruptFileError(f"{component} cannot be read ({error!s:.200})") from None
