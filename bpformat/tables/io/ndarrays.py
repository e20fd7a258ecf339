"""Readers for files of n-dimensional arrays: npy, npz and HDF5."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import split_range
from bpformat.errors import InputError
from bpformat.tables.chunks import ArrowChunk, Chunk, compute_chunk_rows
from bpformat.tables.io.in_memory import wrap_matrix
from bpformat.tables.table import Table
from bpformat.typing import ColumnName

if TYPE_CHECKING:
    import h5py

type _StoredArray = np.ndarray | _Hdf5Array
type _ArrayOpener = Callable[[], AbstractContextManager[Mapping[str, _StoredArray]]]


class _Hdf5Array:
    """An HDF5 dataset with the conventions that its attributes declare: netCDF's fill values and MATLAB's layout."""

    def __init__(self, dataset: "h5py.Dataset") -> None:
        self._dataset, self.dtype = dataset, dataset.dtype
        self._is_column_major = "MATLAB_class" in dataset.attrs and dataset.ndim == 2
        self.shape: tuple[int, ...] = dataset.shape or ()
        if self._is_column_major:
            self.shape = self.shape[1:] if len(dataset) == 1 else self.shape[::-1]
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return next(iter(self.shape))

    def __getitem__(self, row_range: slice) -> np.ndarray:
        dataset = self._dataset
        if self._is_column_major:
            values = dataset[:, row_range].T if self.ndim == 2 else dataset[0, row_range]
            return values.astype(bool) if dataset.attrs["MATLAB_class"] in (b"logical", "logical") else values
        values = dataset[row_range]
        attributes = (np.ravel(dataset.attrs.get(name, ())) for name in ("_FillValue", "missing_value"))
        fill_values = [value for values in attributes if values.dtype.kind in "iuf" for value in values]
        if not fill_values or values.dtype.kind not in "iuf":
            return values
        if values.dtype.kind == "f":
            return np.where(np.isin(values, np.array(fill_values, values.dtype)), np.nan, values)
        return np.ma.masked_array(values, np.isin(values, fill_values))


def read_npy(path: Path) -> Table:
    return _join_arrays(partial(_open_npy, path), path.name, [])


def read_npz(path: Path, keys: list[str]) -> Table:
    with np.load(path) as archive:
        if {"data", "format", "shape"} <= set(archive) and not keys:
            from scipy.sparse import load_npz

            return wrap_matrix(load_npz(path))
        arrays = {key: archive[key] for key in _select_keys(list(archive), path.name, keys)}
    return _join_arrays(lambda: nullcontext(arrays), path.name, keys)


def read_hdf5(path: Path, keys: list[str]) -> Table:
    return _join_arrays(partial(_open_hdf5, path), path.name, [key.strip("/") for key in keys])


def _open_npy(path: Path) -> AbstractContextManager[Mapping[str, _StoredArray]]:
    return nullcontext({"": np.load(path, mmap_mode="r")})


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Mapping[str, _StoredArray]]:
    import h5py

    arrays: dict[str, _StoredArray] = {}

    def collect_dataset(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and not name.startswith(("#refs#", "#subsystem#")):  # MATLAB's internals.
            arrays[name] = _Hdf5Array(item)

    with h5py.File(path) as file:
        file.visititems(collect_dataset)
        yield arrays


def _select_keys(available_keys: list[str], display_name: str, keys: list[str]) -> list[str]:
    if not keys and len(available_keys) == 1:
        return available_keys
    if not keys or any(key not in available_keys for key in keys):
        listing = ", ".join(map(repr, available_keys[:20]))
        raise InputError(f"{display_name} contains the arrays {listing}; select one or more with key=.")
    return keys


def _join_arrays(open_arrays: _ArrayOpener, display_name: str, keys: list[str]) -> Table:
    """Concatenate the arrays at `keys` column-wise. A 1-D array is named by its key, and other columns by position."""
    with open_arrays() as arrays_by_key:
        keys = _select_keys(list(arrays_by_key), display_name, keys)
        arrays = [arrays_by_key[key] for key in keys]
        if any(array.ndim not in (1, 2) or len(array) != len(arrays[0]) for array in arrays):
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise InputError(
                f"The arrays of {display_name} must have 1 or 2 dimensions and the same length, "
                f"got the shapes {shapes}."
            )
        names: list[ColumnName] = []
        for key, array in zip(keys, arrays, strict=True):
            array_names = _read_rows(array, slice(0, 0)).names
            if array.dtype.names:
                names += array_names
            elif array.ndim == 1:
                names.append(key or 0)
            else:
                names += range(len(names), len(names) + len(array_names))
        row_count = len(arrays[0])
    row_ranges = list(split_range(row_count, compute_chunk_rows(len(names))))
    return Table(names, partial(_iter_chunks, open_arrays, keys, row_ranges), row_count=row_count)


def _iter_chunks(
    open_arrays: _ArrayOpener, keys: list[str], row_ranges: list[slice], positions: Sequence[int]
) -> Iterator[Chunk]:
    with open_arrays() as arrays_by_key:
        for row_range in row_ranges:
            tables = [_read_rows(arrays_by_key[key], row_range) for key in keys]
            if len(tables) == 1:
                yield from tables[0].iter_chunks()
                continue
            sources = [(table, index) for table in tables for index in range(len(table.names))]
            chunks = {table: list(table.iter_chunks()) for table in tables}
            columns = {}
            for position in positions:
                table, index = sources[position]
                columns[position] = pa.chunked_array([chunk.get_column(index) for chunk in chunks[table]])
            yield ArrowChunk(columns, row_range.stop - row_range.start)


def _read_rows(array: _StoredArray, row_range: slice) -> Table:
    values = array[row_range]
    return wrap_matrix(values if values.ndim == 2 or values.dtype.names else values[:, None])
