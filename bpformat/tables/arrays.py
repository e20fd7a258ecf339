"""Conversions between NumPy, pandas and Arrow columns.

pyarrow's own conversions import pandas, even for a Python scalar, so numbers and strings go through buffers instead.
"""

import datetime
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.optional import is_instance_of
from bpformat.errors import InputError
from bpformat.tables.time_zones import get_zone_name
from bpformat.typing import ColumnLike

type ArrowArray = pa.Array[Any]
"""An Arrow array whose element type is known only at run time."""

_NULL_LITERALS = ("nan", "NaT", "<NA>")


def get_storage_dtype(type: pa.DataType) -> np.dtype:
    """Return the NumPy dtype that stores a fixed-width Arrow type. Temporal types are stored as integer ticks."""
    if pa.types.is_boolean(type):
        return np.dtype(bool)
    kind = "f" if pa.types.is_floating(type) else "u" if pa.types.is_unsigned_integer(type) else "i"
    return np.dtype(f"<{kind}{type.bit_width // 8}")


def is_text(type: pa.DataType) -> bool:
    return pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type)


def is_number(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or pa.types.is_floating(type)


def get_values(array: pa.Array) -> np.ndarray:
    """Return a view of a fixed-width array's values. The values at null positions are undefined."""
    dtype = get_storage_dtype(array.type)
    if len(array) == 0:
        return np.zeros(0, dtype)
    data = array.buffers()[1]
    assert data is not None
    if dtype.kind == "b":
        return _unpack_bits(data, array.offset, len(array))
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def get_text_buffers(array: pa.Array) -> tuple[np.ndarray, NDArray[np.uint8]]:
    """Return views of a text array's offsets and of the bytes that they span."""
    dtype = np.dtype("<i8" if pa.types.is_large_string(array.type) else "<i4")
    _, offset_buffer, text_buffer = array.buffers()
    if len(array) == 0:
        return np.zeros(1, dtype), np.zeros(0, np.uint8)
    assert offset_buffer is not None
    offsets = np.frombuffer(offset_buffer, dtype, len(array) + 1, array.offset * dtype.itemsize)
    return offsets, np.frombuffer(text_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]


def get_null_mask(array: pa.Array) -> NDArray[np.bool_]:
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count > 0)
    validity = array.buffers()[0]
    assert validity is not None
    return ~_unpack_bits(validity, array.offset, len(array))


def get_true_mask(flags: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return the mask of the booleans that are true, and not null."""
    array = to_arrow(flags)
    return get_values(array) & ~get_null_mask(array)


def build_validity_buffer(null_mask: np.ndarray | None) -> pa.Buffer | None:
    if null_mask is None or not null_mask.any():
        return None
    return pa.py_buffer(np.packbits(~null_mask, bitorder="little"))


def from_numpy(data: np.ndarray, missing: np.ndarray | None = None, type: pa.DataType | None = None) -> ArrowArray:
    """Wrap `data` in a fixed-width Arrow array that is null where the mask `missing` is true."""
    type = pa.from_numpy_dtype(data.dtype) if type is None else type
    storage = np.ascontiguousarray(data, get_storage_dtype(type))
    if storage.dtype.kind == "b":
        storage = np.packbits(storage, bitorder="little")
    return pa.Array.from_buffers(type, len(data), [build_validity_buffer(missing), pa.py_buffer(storage)])


def from_strings(texts: Sequence[str | None]) -> ArrowArray:
    """Convert Python strings to a `large_string` array."""
    encoded = [text.encode() if text else b"" for text in texts]
    offsets = lengths_to_offsets(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    validity = build_validity_buffer(np.array([text is None for text in texts]) if None in texts else None)
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def to_large_string(array: pa.Array) -> ArrowArray:
    """Cast to `large_string`. Even a cast that changes nothing takes several microseconds."""
    return array if array.type == pa.large_string() else array.cast(pa.large_string())


def fill_empty_text(array: ArrowArray) -> ArrowArray:
    """Replace the nulls of a text array with empty strings."""
    return array.fill_null(from_strings([""])[0]) if array.null_count else array


def to_arrow(column: ColumnLike) -> ArrowArray:
    """Convert a column to one contiguous Arrow array. Python objects of mixed types are converted to text."""
    if isinstance(column, pa.Array):
        return _decode_extension(column) if isinstance(column.type, pa.BaseExtensionType) else column
    if isinstance(column, pa.ChunkedArray):
        if column.num_chunks == 1:
            return to_arrow(column.chunk(0))
        return to_arrow((column.cast(pa.large_string()) if is_text(column.type) else column).combine_chunks())
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        data = np.asarray(column, column.dtype.newbyteorder("=") if column.dtype.itemsize <= 8 else np.float64)
        return from_numpy(data, np.ma.getmaskarray(column) if hasattr(column, "mask") else _find_default_nans(data))
    if isinstance(column, np.ndarray) and hasattr(column, "mask") and column.dtype.kind in "OSU":
        return to_arrow(cast(ColumnLike, column.tolist()))  # Masked cells become None.
    if hasattr(column, "to_arrow"):
        require_arrow_type(getattr(column, "name", ""), getattr(column, "dtype", None))
        return to_arrow(column.to_arrow())
    if isinstance(dtype := getattr(column, "dtype", None), np.dtype):
        if dtype.kind in "biuf" and not isinstance(column, np.ndarray):
            return to_arrow(np.asarray(column))
    elif hasattr(column, "sparse"):
        return to_arrow(column.sparse.to_dense())  # type: ignore[union-attr]
    try:
        array = to_arrow(infer_array(column))
    except pa.ArrowException, OverflowError, TypeError:
        return _convert_objects(column)
    is_extension = isinstance(getattr(array.type, "value_type", array.type), pa.ExtensionType)
    return _convert_objects(column) if is_extension else array


def require_arrow_type(name: str, polars_dtype: object) -> None:
    if "Int128" in str(polars_dtype):
        raise InputError(
            f"Column {name!r} has the type {polars_dtype}, which Arrow lacks; cast it to Int64 or Decimal."
        )


def count_dimensions(value: Any) -> int:
    """Return `np.ndim(value)`, without converting an Arrow or polars column, whose type NumPy may lack."""
    is_column = isinstance(value, pa.Array | pa.ChunkedArray) or is_instance_of(value, "polars", "Series")
    return 1 if is_column else np.ndim(value)


def _find_default_nans(data: np.ndarray) -> NDArray[np.bool_] | None:
    """NumPy and pandas write `np.nan` for a missing value. Any other NaN stays a value, so that its bits survive."""
    if data.dtype.kind != "f":
        return None
    return data.view(f"u{data.itemsize}") == np.array(np.nan, data.dtype).view(f"u{data.itemsize}")


def decode_dictionary(array: pa.Array) -> ArrowArray:
    if not isinstance(array, pa.DictionaryArray):
        return array
    values = array.dictionary
    return (to_large_string(values) if is_text(values.type) else values).take(array.indices)


def decode_array(array: pa.Array) -> ArrowArray:
    """Undo dictionary encoding, and replace NaN with null."""
    array = decode_dictionary(array)
    if pa.types.is_floating(array.type) and (is_nan := np.isnan(get_values(array))).any():
        return from_numpy(get_values(array), is_nan | get_null_mask(array), array.type)
    return array


def infer_array(column: Any) -> ArrowArray:
    """Call `pa.array`, with a storable name for any time zone object."""
    dtype = getattr(column, "dtype", None)
    if getattr(categories := getattr(dtype, "categories", None), "tz", None):
        codes = np.asarray(getattr(column, "cat", column).codes)
        return pa.DictionaryArray.from_arrays(
            from_numpy(codes, codes < 0), infer_array(categories), ordered=column.dtype.ordered
        )
    if zone := getattr(dtype, "tz", None):
        instants = pa.array(getattr(column, "dt", column).tz_convert(None))
        return instants.cast(pa.timestamp(column.dtype.unit, get_zone_name(zone)))
    if dtype is None or dtype == np.dtype(object):
        first = next((value for value in column if value is not None and str(value) not in _NULL_LITERALS), None)
        if isinstance(first, datetime.datetime) and first.tzinfo:
            return pa.array(column, pa.timestamp("us", get_zone_name(first.tzinfo)), from_pandas=True)
    return pa.array(column, from_pandas=True)


def _decode_extension(array: Any) -> ArrowArray:
    """Convert an extension array to the values that it denotes, which may differ from those that it stores."""
    name = array.type.extension_name
    if name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    if name == "arrow.uuid":
        return pa.array([value and str(value) for value in array.to_pylist()], pa.large_string())
    if name.startswith("pandas."):
        return _convert_objects(array.to_pandas())
    return to_arrow(array.storage)


def find_labeled_rows(labels: Sequence[pa.Array]) -> np.ndarray:
    """Return the mask of the rows that have a label for every target."""
    return ~np.logical_or.reduce([get_null_mask(decode_array(column)) for column in labels])


def _convert_objects(column: ColumnLike) -> ArrowArray:
    """Convert a column for which Arrow infers no usable type."""
    import pandas as pd

    series = pd.Series(column)
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.map(str).is_unique:
        return to_arrow(pa.array(series.cat.rename_categories(str)))  # type: ignore[arg-type]
    values = series.astype(object)
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type == "complex":
        raise InputError("Complex data not supported; pass the real and imaginary parts as separate columns.")
    if inferred_type in ("floating", "mixed-integer-float", "decimal"):
        return to_arrow(values.to_numpy(np.float64, na_value=np.nan))
    if inferred_type == "integer" and values.min() >= 0 and values.max() < 2**64:
        return pa.array(values, pa.uint64(), from_pandas=True)
    try:
        return to_arrow(pa.array(values.map(str, na_action="ignore"), pa.large_string(), from_pandas=True))
    except UnicodeError as error:
        raise InputError(f"A text cell is not valid Unicode ({error}); correct or remove it.") from None


def _unpack_bits(buffer: pa.Buffer, bit_offset: int, length: int) -> NDArray[np.bool_]:
    byte_offset, skipped_bits = divmod(bit_offset, 8)
    packed = np.frombuffer(buffer, np.uint8, offset=byte_offset)
    return np.unpackbits(packed, count=skipped_bits + length, bitorder="little")[skipped_bits:].view(bool)
