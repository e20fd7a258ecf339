"""Serialization of a column to and from the named buffers that the layouts store."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from bpformat.errors import CorruptFileError, check_integrity
from bpformat.tables.arrays import (
    ArrowArray,
    build_validity_buffer,
    fill_empty_text,
    from_numpy,
    get_null_mask,
    get_storage_dtype,
    get_text_buffers,
    get_values,
    is_text,
    to_arrow,
    to_large_string,
)
from bpformat.tables.field import Field


def to_buffers(array: pa.Array) -> dict[str, np.ndarray]:
    """Serialize a column.

    The buffers are `data` (uint8 for text and booleans), `offsets` (int64, only for text) and `missing` (uint8, 0 or 1,
    only if the column has nulls).
    """
    column = to_arrow(array)
    null_buffers = {"missing": get_null_mask(column).view(np.uint8)} if column.null_count else {}
    if is_text(column.type):
        column = to_large_string(column)
        offsets, text = get_text_buffers(fill_empty_text(column))
        return {"data": text, "offsets": offsets - offsets[0], **null_buffers}
    data = get_values(column)
    if data.dtype.kind == "b":
        data = data.view(np.uint8)
    if null_buffers:
        data = np.where(null_buffers["missing"], data.dtype.type(0), data)
    return {"data": data, **null_buffers}


def from_buffers(field: Field, length: int, buffers: Mapping[str, np.ndarray]) -> ArrowArray:
    """Deserialize and validate the result of `to_buffers`. Each buffer may have its own dtype or be raw bytes."""

    def read_buffer(name: str, dtype: DTypeLike, item_count: int | None) -> np.ndarray:
        check_integrity(name in buffers, f"column {field.name!r} has no {name} buffer")
        buffer, dtype = np.ascontiguousarray(buffers[name]), np.dtype(dtype)
        has_expected_type = buffer.ndim == 1 and buffer.dtype in (dtype, np.uint8)
        has_expected_size = item_count is None or buffer.nbytes == item_count * dtype.itemsize
        check_integrity(
            has_expected_type and has_expected_size,
            f"the {name} buffer of column {field.name!r} has the wrong type or size for {length} rows",
        )
        return np.require(buffer.view(dtype), requirements="A")

    def read_flags(name: str) -> np.ndarray:
        flags = read_buffer(name, np.uint8, length)
        check_integrity(
            flags.max(initial=0) <= 1, f"the {name} buffer of column {field.name!r} has a value other than 0 or 1"
        )
        return flags.view(bool)

    check_integrity(length >= 0, f"column {field.name!r} has a negative length")
    null_mask = read_flags("missing") if "missing" in buffers else None
    if field.type == "text":
        offsets, text = read_buffer("offsets", "<i8", length + 1), read_buffer("data", np.uint8, None)
        check_integrity(
            offsets[0] == 0 and offsets[-1] == len(text), f"the offsets of column {field.name!r} do not span its text"
        )
        check_integrity((offsets[1:] >= offsets[:-1]).all(), f"the offsets of column {field.name!r} are out of order")
        arrow_buffers = [build_validity_buffer(null_mask), pa.py_buffer(offsets), pa.py_buffer(text)]
        array = pa.Array.from_buffers(field.arrow_type, length, arrow_buffers)
    elif field.type == "bool":
        array = from_numpy(read_flags("data"), null_mask, field.arrow_type)
    else:
        data = read_buffer("data", get_storage_dtype(field.arrow_type), length)
        array = from_numpy(data, null_mask, field.arrow_type)
    try:
        array.validate(full=True)
    except pa.ArrowException as error:
        raise CorruptFileError(f"column {field.name!r} is invalid ({error})") from None
    return array
