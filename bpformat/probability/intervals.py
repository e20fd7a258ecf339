"""The domain of a binned column: its intervals, and the range of values that sampling draws from each."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.errors import CorruptFileError, InputError, check_integrity
from bpformat.probability.document import BINNED_TYPE, INTERVAL_TYPE
from bpformat.probability.domain import (
    ColumnDomain,
    format_value,
    is_numeric_field,
    pack_values,
    to_python_values,
    unpack_values,
)
from bpformat.probability.grid import Grid, Numbers, parse_grid, to_numbers
from bpformat.tables.arrays import decode_array, from_numpy, get_null_mask, get_values, is_number, is_text
from bpformat.tables.field import Field
from bpformat.typing import IntArray, Record

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class SamplingBounds:
    """For each interval, the inclusive bounds of its sampled values, in the column's storage dtype.

    Equal bounds are a single value. Otherwise the values are the grid's points within the bounds and the interval.
    """

    low: np.ndarray
    high: np.ndarray
    grid: Grid

    @property
    def field(self) -> Field:
        """The field of the column's values."""
        return self.grid.field

    def to_record(self) -> Record:
        buffers = pack_values(from_numpy(np.concatenate([self.low, self.high]), type=self.field.arrow_type))
        return {"field": self.field.to_record()[1:], "buffers": buffers, **self.grid.to_record()}

    @classmethod
    def from_record(cls, name: str | int, record: object, interval_count: int) -> Self:
        if not isinstance(record, dict) or not isinstance(record.get("field"), list):
            raise CorruptFileError(f"'bounds' of column {name!r} must be a map with the array 'field'")
        field = Field.from_record([name, *record["field"]])
        check_integrity(
            is_numeric_field(field) and not field.source_type, f"binned column {name!r} must have numbers or times"
        )
        bounds = unpack_values(field, 2 * interval_count, record.get("buffers"))
        low, high = get_values(bounds).reshape(2, -1)
        magnitude = float(np.abs(np.stack([low, high])[:, low < high].astype(float)).max(initial=0))
        check_integrity(
            not bounds.null_count and np.all(low <= high) and math.isfinite(magnitude),
            f"the bounds of column {name!r} must be equal, or finite and increasing",
        )
        return cls(low, high, parse_grid(field, record, magnitude))


@dataclass(frozen=True, eq=False)
class IntervalDomain(ColumnDomain):
    """A domain whose `values` are int64 indices of the right-closed intervals between `edges`."""

    edges: tuple[float, ...]
    """Numbers, or ticks for a temporal column. The first and last can be infinite."""
    bounds: SamplingBounds | None = None
    """None if the file stores only the edges."""
    is_automatic: bool = False
    """Whether `fit` chose the bins, so that samples have values by default."""

    @property
    def type_name(self) -> str:
        return BINNED_TYPE if self.is_automatic or self.value_field.is_time else INTERVAL_TYPE

    @property
    def value_field(self) -> Field:
        """The field in which values are compared with `edges`."""
        if self.bounds and (self.is_automatic or self.bounds.field.is_time):
            return self.bounds.field
        return Field(self.name, "float64")

    @cached_property
    def interval_indices(self) -> IntArray:
        """The interval of each code, or -1 for null."""
        return get_values(pc.fill_null(self.values, -1))

    @cached_property
    def python_values(self) -> list[object]:
        """The intervals, with None for null. An automatic bin of a single value is that value."""
        labels = list[object](self._intervals)
        if self.bounds and self.is_automatic:
            field, low, high = self.bounds.field, self.bounds.low, self.bounds.high
            values = to_python_values(field, from_numpy(low, type=field.arrow_type))
            labels = [values[index] if low[index] == high[index] else label for index, label in enumerate(labels)]
        return [labels[index] if index >= 0 else None for index in self.interval_indices.tolist()]

    def cast_values(self, values: pa.Array) -> pa.Array:
        """Convert values or the text of intervals to interval indices, with -1 for a value outside the edges."""
        if (interval_indices := self.parse_intervals(values)) is not None:
            return interval_indices
        numbers = self.parse_numbers(values)
        return from_numpy(find_intervals(get_values(numbers), self.edges), get_null_mask(numbers))

    def parse_numbers(self, values: pa.Array) -> pa.Array:
        """Cast to a type that is comparable with `edges`. A number need not fit the column's own type."""
        values, field = decode_array(values), self.value_field
        is_integer = pa.types.is_integer(field.arrow_type)
        if field.is_number and is_number(values.type):
            return values if is_integer else values.cast(field.arrow_type, safe=False)
        if is_integer:
            with suppress(InputError):  # float64 would round a large integer.
                return field.cast_column(values)
        return (Field(self.name, "float64") if is_integer else field).cast_column(values)

    def parse_intervals(self, values: pa.Array) -> pa.Array | None:
        """Return the interval indices if `values` is the text of intervals, else None."""
        values = decode_array(values)
        if not is_text(values.type):
            return None
        interval_indices = pc.index_in(values, pa.array(self._label_texts, values.type))
        return interval_indices.cast(pa.int64()) if interval_indices.null_count == values.null_count else None

    def find_code(self, value: object) -> int:
        # The interval of a single value is not in `python_values`, but its text is recognized.
        return super().find_code(format_value(value) if self.is_interval(value) else value)

    def is_interval(self, value: object) -> bool:
        """Return whether `value` is one of the intervals, or its text."""
        return format_value(value) in self._label_texts

    @cached_property
    def position_ranges(self) -> tuple[Numbers, Numbers]:
        """The half-open range of grid positions of each interval. It is empty if the interval is a single value."""
        assert self.bounds is not None
        grid, is_range = self.bounds.grid, self.bounds.low < self.bounds.high
        low, high = (to_numbers(np.where(is_range, bounds, 0)) for bounds in (self.bounds.low, self.bounds.high))
        edges = np.array(self.edges, low.dtype)
        left, right = edges[:-1].clip(low, high), edges[1:].clip(low, high)
        starts = np.where(edges[:-1] < low, grid.find_positions(low, "left"), grid.find_positions(left, "right"))
        return starts, np.where(is_range, np.maximum(starts, grid.find_positions(right, "right")), starts)

    def to_records(self) -> tuple[Record, Record]:
        header_entry, body_entry = super().to_records()
        body_entry["details"] = list(self.edges)
        if self.bounds:
            body_entry["bounds"] = self.bounds.to_record() | {"automatic": self.is_automatic}
        return header_entry | {"type": self.type_name}, body_entry

    @classmethod
    def from_records(cls, header_entry: Record, body_entry: Record) -> "IntervalDomain":
        name, edges = header_entry["name"], body_entry["details"]
        indices = ColumnDomain.from_records(header_entry | {"type": "int64"}, body_entry | {"details": []})
        is_interval_type = header_entry["type"] == INTERVAL_TYPE
        edge_types = set(map(type, edges))
        check_integrity(
            (edge_types in ({int}, {float}) if is_interval_type else edge_types <= {int, float})
            and are_valid_edges(np.array(edges, float).tolist() if is_interval_type else edges),
            f"the bin edges of column {name!r} must be two or more increasing numbers of one type",
        )
        interval_indices = get_values(indices.values.drop_null())
        check_integrity(
            np.all((interval_indices >= 0) & (interval_indices < len(edges) - 1)),
            f"an interval index of column {name!r} is out of range",
        )
        domain = cls(indices.field, indices.values, tuple(edges))
        if is_interval_type and "bounds" not in body_entry:
            return domain
        bounds = SamplingBounds.from_record(name, body_entry.get("bounds"), len(edges) - 1)
        domain = replace(domain, bounds=bounds, is_automatic=body_entry["bounds"].get("automatic") is True)
        check_integrity(domain.type_name == header_entry["type"], f"the bounds of column {name!r} contradict its type")
        try:
            _ = domain.python_values, domain.position_ranges
        except pa.ArrowException, ValueError, OverflowError, TypeError, NotImplementedError:
            raise CorruptFileError(f"the bin edges of column {name!r} are not values of its type") from None
        return domain

    @cached_property
    def _series(self) -> "pd.Series":
        import pandas as pd

        from bpformat.probability.interval_categorical import IntervalCategorical

        dtype = pd.CategoricalDtype(self._intervals, ordered=True)
        return pd.Series(IntervalCategorical.from_codes(self.interval_indices, dtype=dtype))

    @cached_property
    def _label_texts(self) -> list[str]:
        return list(map(format_value, self._intervals))

    @cached_property
    def _intervals(self) -> "pd.IntervalIndex":
        import pandas as pd

        field, edges = self.value_field, list(self.edges)
        if field.type == "float32":
            edges = [float(str(np.float32(edge))) for edge in edges]
        if self.bounds is None or field.type.startswith("float"):
            return pd.IntervalIndex.from_breaks(edges)
        if field.is_number and max(map(abs, edges[1:-1]), default=0) < 2**52:
            return pd.IntervalIndex.from_breaks([edge + 0.5 for edge in edges])
        # Times and large integers have no infinity, so the bounds replace it.
        if edges[0] == -math.inf:
            edges[0] = max(int(self.bounds.low[0]) - 1, np.iinfo(self.bounds.low.dtype).min)
        if edges[-1] == math.inf:
            edges[-1] = int(self.bounds.high[-1])
        return pd.IntervalIndex.from_breaks(_convert_to_interval_type(field, edges))


def are_valid_edges(edges: Sequence[float]) -> bool:
    """Return whether there are at least two edges and they increase strictly."""
    return len(edges) >= 2 and all(left < right for left, right in itertools.pairwise(edges))


def find_intervals(values: np.ndarray, edges: Sequence[float]) -> IntArray:
    """Return the interval index of each value, or -1. An interval that starts at minus infinity includes it."""
    is_in_range = ((values > edges[0]) | (edges[0] == -math.inf)) & (values <= edges[-1])
    if values.dtype.kind == "f":
        interval_indices = np.array(edges[1:-1], float).searchsorted(values)
    else:  # Converting to floats would round large integers.
        limits = np.iinfo(values.dtype)
        inner_edges = [min(math.floor(edge), limits.max) for edge in edges[1:-1] if edge >= limits.min]
        interval_indices = np.array(inner_edges, values.dtype).searchsorted(values) + len(edges) - 2 - len(inner_edges)
    return np.where(is_in_range, interval_indices, -1)


def _convert_to_interval_type(field: Field, edges: Sequence[float]) -> "pd.Index":
    """Convert integer edges to a type that `pandas.Interval` accepts: it has no dates or times of day."""
    import pandas as pd

    values = field.from_record_values(edges)
    if field.type == "date":
        values = values.cast(pa.timestamp("s"))
    elif field.type == "time":
        values = values.view(pa.duration("us"))
    return pd.Index(values.to_pandas())
