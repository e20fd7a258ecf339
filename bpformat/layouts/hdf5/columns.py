"""Ids, labels and kept columns as HDF5 datasets."""

import os
import re
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.limits import MAX_UNPACKED_BYTES
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import check_integrity
from bpformat.layouts.hdf5.arrays import make_string_dtype
from bpformat.layouts.hdf5.store import Hdf5Reader, Hdf5Writer
from bpformat.tables.arrays import decode_dictionary, get_null_mask, get_storage_dtype
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field

_MAX_STRING_WIDTH = 255  # Above this width, padding every row to the longest string takes too much space.
_SAFE_NAME_PATTERN = re.compile(r"\w[\w .()%+-]{0,199}", re.ASCII)


class ColumnPaths(NamedTuple):
    values: str
    null_mask: str | None = None


def list_column_paths(metadata: DatasetMetadata) -> list[ColumnPaths]:
    """Return the HDF5 paths of each of `metadata.fields`."""
    label_paths = ["labels"] if len(metadata.targets) == 1 else _list_group_paths("labels", metadata.targets)
    return [
        ColumnPaths("ids"),
        *(ColumnPaths(path, f"missing_{path}" if metadata.is_extended else None) for path in label_paths),
        *map(
            ColumnPaths,
            _list_group_paths("kept", metadata.kept),
            _list_group_paths("missing", metadata.kept),
            strict=True,
        ),
    ]


def _list_group_paths(group: str, fields: Sequence[Field]) -> list[str]:
    names = [str(field.name) for field in fields]
    are_names_safe = len(set(names)) == len(names) and all(map(_SAFE_NAME_PATTERN.fullmatch, names))
    return [f"{group}/{name}" for name in (names if are_names_safe else range(len(names)))]


def _get_dataset_dtype(field: Field) -> np.dtype:
    return np.dtype(np.uint8) if field.type == "bool" else get_storage_dtype(field.arrow_type)


class ColumnWriter:
    """Writes one column. Text is buffered in `spool` until `finish`, because a dataset's width is fixed on creation."""

    def __init__(self, writer: Hdf5Writer, paths: ColumnPaths, field: Field, spool: IO[bytes]) -> None:
        path, mask_path = paths
        self._writer, self._path, self._spool = writer, path, spool
        self._data = None if field.type == "text" else writer.create_array(path, _get_dataset_dtype(field))
        self._null_mask = writer.create_array(mask_path, np.uint8) if mask_path else None
        self._spool_offsets: list[int] = []
        self._max_width = 1
        self._is_fixed_width = True

    def append_values(self, column: pa.Array) -> None:
        buffers, null_mask = to_buffers(column), get_null_mask(column)
        data = buffers["data"]
        if self._null_mask is not None:
            self._null_mask.append_rows(null_mask.view(np.uint8))
        if self._data is not None:
            self._data.append_rows(np.where(null_mask, np.nan, data) if data.dtype.kind == "f" else data.copy())
            return
        lengths = np.diff(buffers["offsets"])
        self._max_width = max(self._max_width, int(lengths.max()))
        # A zero byte would terminate a fixed-width string.
        self._is_fixed_width &= self._max_width <= _MAX_STRING_WIDTH and bool(data.all())
        self._spool_offsets.append(self._spool.seek(0, os.SEEK_END))
        np.save(self._spool, lengths)
        np.save(self._spool, data)

    def finish(self) -> None:
        if self._data is not None:
            return
        chunks = map(self._read_spooled_chunk, self._spool_offsets)
        if self._is_fixed_width:
            strings = self._writer.create_array(self._path, make_string_dtype(self._max_width))
            for lengths, text in chunks:
                padded = np.zeros((len(lengths), self._max_width), np.uint8)
                padded[np.arange(self._max_width) < lengths[:, None]] = text
                strings.append_rows(padded.view(f"S{self._max_width}")[:, 0])
            return
        data = self._writer.create_array(f"{self._path}/data", np.uint8)
        offsets = self._writer.create_array(f"{self._path}/offsets", np.int64)
        offsets.append_rows(np.zeros(1, np.int64))
        for lengths, text in chunks:
            offsets.append_rows(data.row_count + np.cumsum(lengths))
            data.append_rows(text)

    def _read_spooled_chunk(self, offset: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the string lengths and the UTF-8 bytes of one chunk."""
        self._spool.seek(offset)
        return np.load(self._spool), np.load(self._spool)


class ColumnReader:
    """Reads one column sequentially, once."""

    def __init__(self, reader: Hdf5Reader, paths: ColumnPaths, field: Field, row_count: int) -> None:
        path, mask_path = paths
        self._field, self._null_mask, self._offsets = field, None, None
        if mask_path:
            self._null_mask = reader.open_array(mask_path).check_type(np.uint8, row_count)
        if field.type != "text":
            self._data = reader.open_array(path).check_type(_get_dataset_dtype(field), row_count)
        elif reader.has_array(path):
            strings = reader.open_array(path)
            self._data = strings.check_type(f"S{min(strings.dtype.itemsize, _MAX_STRING_WIDTH)}", row_count)
        else:
            self._data = reader.open_array(f"{path}/data")
            self._offsets = reader.open_array(f"{path}/offsets").check_type(np.int64, row_count + 1)
            self._next_offsets = self._offsets.read_rows(1)
            check_integrity(self._next_offsets[0] == 0, f"the offsets of column {field.name!r} do not start at 0")

    def prefetch_sizes(self, row_count: int) -> np.ndarray | int:
        """Prepare to read the next `row_count` values, and return the size in bytes of each, or one size for all."""
        if self._offsets is None:
            return self._data.dtype.itemsize
        offsets = self._next_offsets = np.concatenate([self._next_offsets, self._offsets.read_rows(row_count)])
        check_integrity(
            (offsets[1:] >= offsets[:-1]).all(), f"the offsets of column {self._field.name!r} are out of order"
        )
        return np.diff(offsets).clip(max=MAX_UNPACKED_BYTES) + offsets.itemsize  # Corrupt sizes must not overflow.

    def read_values(self, row_count: int) -> pa.Array:
        """Return the next `row_count` values, which `prefetch_sizes` has prepared."""
        is_text = self._field.type == "text"
        buffers = self._read_text_buffers(row_count) if is_text else {"data": self._data.read_rows(row_count)}
        if self._null_mask is not None:
            buffers["missing"] = self._null_mask.read_rows(row_count)
        return decode_dictionary(from_buffers(self._field, row_count, buffers))

    def _read_text_buffers(self, row_count: int) -> dict[str, np.ndarray]:
        if self._offsets is not None:
            offsets = self._next_offsets[: row_count + 1] - self._next_offsets[0]
            self._next_offsets = self._next_offsets[row_count:]
            return {"offsets": offsets, "data": self._data.read_rows(int(offsets[-1]))}
        strings = self._data.read_rows(row_count)
        lengths, padded = np.strings.str_len(strings), strings.view(np.uint8).reshape(row_count, -1)
        text = padded[np.arange(strings.itemsize) < lengths[:, None]]
        return {"offsets": lengths_to_offsets(lengths), "data": text}
