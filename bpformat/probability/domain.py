"""The domain of a column: the mapping between its values, in their source dtype, and integer codes."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bpformat.errors import InputError, check_integrity
from bpformat.tables.arrays import decode_array, from_numpy, get_null_mask, get_values, to_arrow
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field
from bpformat.typing import ColumnName, IntArray, Record

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class ColumnDomain:
    """The distinct values of one column. A code is an index into `values`."""

    field: Field
    values: pa.Array
    """Distinct and sorted, with null last."""

    @property
    def name(self) -> ColumnName:
        return self.field.name

    def __len__(self) -> int:
        return len(self.values)

    @property
    def numeric_code_count(self) -> int:
        """The number of leading codes that are in the order of numbers or times, so that adjacent ones are similar."""
        return len(self) - self.values.null_count if is_numeric_field(self.field) else 0

    @cached_property
    def python_values(self) -> list[object]:
        """The values as Python objects, with None for null."""
        return to_python_values(self.field, self.values)

    def decode_codes(self, codes: IntArray) -> "pd.Series":
        """Convert codes to values in the source dtype."""
        import pandas as pd

        return pd.Series(self._series.array.take(codes), dtype=self._series.dtype, copy=False)

    def cast_values(self, values: pa.Array) -> pa.Array:
        """Cast to the type of `self.values`. Text is parsed."""
        return normalize_negative_zero(self.field.cast_column(values))

    def find_code(self, value: object) -> int:
        """Return the code of `value`, or -1 if it is not in the domain."""
        import pandas as pd

        if not isinstance(value, pd.Interval) and not pd.api.types.is_scalar(value):
            raise InputError(f"A value of column {self.name!r} must be a scalar, got {type(value).__name__}.")
        value = None if pd.isna(value) else value
        if value in self._code_by_value or value is None or isinstance(value, pd.Interval):
            return self._code_by_value.get(value, -1)
        try:
            return pc.index_in(self.cast_values(to_arrow_scalar(value)), self.values).fill_null(-1)[0].as_py()
        except InputError:
            if self.field.is_number and isinstance(value, Real):
                return -1  # For example, 2.5 or 300 in a uint8 column.
            raise

    def filter_values(self, mask: NDArray[np.bool]) -> Self:
        return replace(self, values=self.values.filter(cast("pa.BooleanArray", from_numpy(mask))))

    def to_records(self) -> tuple[Record, Record]:
        """Return the column's entries in the header and in the body of a `.ptree` file."""
        name, type_name, *details = self.field.to_record()
        header_entry = {"name": name, "type": type_name, "values": len(self)}
        return header_entry, {"details": details, "buffers": pack_values(self.values)}

    @classmethod
    def from_records(cls, header_entry: Record, body_entry: Record) -> "ColumnDomain":
        """Validate and decode the result of `to_records`. `body_entry["details"]` is known to be a list."""
        field = Field.from_record([header_entry["name"], header_entry["type"], *body_entry["details"]])
        values = unpack_values(field, header_entry["values"], body_entry.get("buffers"))
        check_integrity(len(values.unique()) == len(values), f"column {field.name!r} has duplicate values")
        return cls(field, values)

    @cached_property
    def _series(self) -> "pd.Series":
        return self.field.to_pandas(self.values)

    @cached_property
    def _code_by_value(self) -> dict[object, int]:
        return {value: code for code, value in enumerate(self.python_values)}


def is_numeric_field(field: Field) -> bool:
    return (field.is_number or field.is_time) and not field.is_categorical


def format_value(value: object) -> str:
    try:
        return "(missing)" if value is None else str(value)
    except NotImplementedError:  # pandas cannot print a timestamp with a zone outside the years 1 to 9999.
        return "(out of range)"


def to_python_values(field: Field, values: pa.Array) -> list[object]:
    """Convert to Python objects, with None for null."""
    if field.is_time:
        objects = field.to_pandas(values).tolist()
    elif field.type == "float32":  # As a Python float, the float32 0.7 would print as 0.699999988079071.
        objects = list(get_values(values))
    else:
        objects = values.to_pylist()
    return [None if is_null else value for value, is_null in zip(objects, get_null_mask(values), strict=True)]


def to_arrow_scalar(value: object) -> pa.Array:
    """Convert a scalar to an array of length 1."""
    import pandas as pd

    # In a list, pyarrow would truncate their nanoseconds.
    return to_arrow(pd.Series([value]) if isinstance(value, pd.Timestamp | pd.Timedelta) else [value])


def to_number(field: Field, value: object) -> float:
    """Convert a bound on a numeric or temporal column to a number or to ticks. It need not fit the column's type."""
    if field.is_number and isinstance(value, Integral | str) and str(value).removeprefix("-").isdecimal():
        return int(value)
    if field.is_number and isinstance(value, Real):
        value = float(value)
    cast_field = Field(field.name, "float64") if field.is_number else field
    array = cast_field.cast_column(to_arrow_scalar(value))
    if array.null_count:
        raise InputError(f"A bound on column {field.name!r} must not be missing, got {value!r}.")
    with np.errstate(over="ignore"):
        return (get_values(array).astype(np.float32) if field.type == "float32" else get_values(array)).item()


def pack_values(values: pa.Array) -> dict[str, bytes]:
    return {key: buffer.tobytes() for key, buffer in to_buffers(values).items()}


def unpack_values(field: Field, length: int, buffers: object) -> pa.Array:
    """Validate and decode the result of `pack_values`."""
    name = field.name
    check_integrity(
        isinstance(buffers, dict) and set(map(type, buffers.values())) == {bytes},
        f"'buffers' of column {name!r} must be a nonempty map of binary values",
    )
    byte_arrays = {key: np.frombuffer(buffer, np.uint8) for key, buffer in cast(Record, buffers).items()}
    values = from_buffers(field, length, byte_arrays)
    check_integrity(decode_array(values).null_count == values.null_count, f"column {name!r} has a NaN value")
    check_integrity(
        not field.is_time or _are_valid_times(field, values), f"column {name!r} has an invalid time or time zone"
    )
    return values


def _are_valid_times(field: Field, values: pa.Array) -> bool:
    try:
        return bool(to_python_values(field, values))
    except pa.ArrowException, ValueError, OverflowError, KeyError, NotImplementedError:
        return False


def normalize_negative_zero(values: pa.Array) -> pa.Array:
    """Replace -0.0 with 0.0, because Arrow distinguishes them and Python does not."""
    if not pa.types.is_floating(values.type):
        return values
    return pc.call_function("add", [values, pa.scalar(0, values.type)])
