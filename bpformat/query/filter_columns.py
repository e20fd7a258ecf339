"""The filters `match_on` and `before`, which compare stored columns with the values of each query row.

Rows are numbered in the order of those columns, so the rows that a query may find are one range of keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bpformat._utils.validation import to_list
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import RowReader
from bpformat.errors import InputError
from bpformat.search.key_ranges import KeyRanges
from bpformat.tables.arrays import decode_array, from_numpy, get_null_mask, get_values
from bpformat.tables.field import Field
from bpformat.typing import ColumnName, ColumnNames

_MAX_INT64_FLOAT = float(2**63 - 1024)


class FilterColumn(NamedTuple):
    """A stored column whose values must equal the query's, or be smaller if `is_before`."""

    position: int
    field: Field
    """The type in which values are compared. It has categories only if they define the order."""
    is_before: bool
    is_verbatim: bool
    """Whether cells of a text file are stored without stripping them or parsing markers of missing values."""

    def convert_values(self, array: pa.Array) -> np.ndarray:
        """Return records of a sortable `value`, `is_missing`, and the sign of the `remainder` that rounding dropped."""
        array, remainder = self._round(decode_array(array))
        array = self.field.cast_column(array)
        if self.field.categories:
            import pyarrow.compute as pc

            array = pc.index_in(array, self.field.from_record_values(self.field.categories))
        is_text = array.type == pa.large_string()
        values = np.array([text or "" for text in array.to_pylist()], object) if is_text else get_values(array)
        records = np.empty(len(array), [("value", values.dtype), ("is_missing", bool), ("remainder", np.int8)])
        records["value"], records["is_missing"], records["remainder"] = values, get_null_mask(array), remainder
        return records

    def _round(self, array: pa.Array) -> tuple[pa.Array, np.ndarray | int]:
        """Round a value that lies between two of the column's, such as a time of day for a column of dates."""
        if self.field.type == "int64" and pa.types.is_floating(array.type):
            exact = np.nan_to_num(get_values(array).astype(np.float64))
            rounded = from_numpy(exact.clip(-_MAX_INT64_FLOAT, _MAX_INT64_FLOAT).astype(np.int64), get_null_mask(array))
            return rounded, np.sign(exact - get_values(rounded))
        if not (self.field.is_time and pa.types.is_temporal(array.type)):
            return array, 0
        import pyarrow.compute as pc

        self.field.check_temporal_type(array.type)
        options = pc.CastOptions(self.field.arrow_type, allow_time_truncate=True)
        try:
            rounded = array.cast(options=options)
            return rounded, np.sign(get_values(array) - get_values(rounded.cast(array.type)))
        except pa.ArrowInvalid as error:
            raise InputError(f"Column {self.field.name!r} has a time that is out of range: {error}.") from None


def find_stored_column(metadata: DatasetMetadata, name: ColumnName, option: str) -> int:
    """Return the position of an exactly stored column. A user's column named "id" shadows the automatic ids."""
    positions = {str(field.name): position for position, field in enumerate(metadata.fields)}
    if str(name) in positions:
        return positions[str(name)]
    if str(name) in map(str, metadata.model.schema.names):
        raise InputError(
            f"{option} needs an exactly stored column, got the lossy feature {name!r}; "
            "compress again, and name it in lossless=."
        )
    raise InputError(f"{option} must name one of the stored columns {', '.join(list(positions)[:20])}, got {name!r}.")


def resolve_filter_columns(
    metadata: DatasetMetadata, match_on: ColumnNames | None, before: ColumnName | None
) -> tuple[FilterColumn, ...]:
    """Return the columns of `match_on`, followed by that of `before`."""
    if isinstance(match_on, Mapping):
        raise InputError("match_on must name columns, got a dict; add its values to the query rows, or use where=.")
    options = [("match_on", name) for name in to_list(match_on)]
    columns = []
    for option, name in options if before is None else [*options, ("before", before)]:
        stored = metadata.fields[position := find_stored_column(metadata, name, option)]
        field = Field(stored.name, stored.type, stored.unit, stored.zone)
        if option == "before" and stored.dtype_kind == "ordered":
            field = replace(field, categories=stored.categories)
        elif option == "before" and field.type == "text" and pa.types.is_decimal(stored.source_arrow_type):
            field = replace(field, type="float64")
        elif pa.types.is_integer(field.arrow_type) and field.type != "uint64":
            field = replace(field, type="int64")  # A query may lie outside the range of a narrower type.
        columns.append(FilterColumn(position, field, option == "before", bool(stored.source_type)))
    return tuple(columns)


class RowKeys:
    """The dense rank of each stored row by some columns, from 1. Rows with equal `match_on` values are a partition."""

    def __init__(self, row_reader: RowReader, columns: Sequence[FilterColumn]) -> None:
        self._columns, self._levels = columns, list[tuple[np.ndarray, np.ndarray]]()
        self.partitions = ranks = np.zeros(row_reader.row_count, np.int64)
        for column in columns:
            encoded = decode_array(row_reader.read_column(column.position)).dictionary_encode(null_encoding="encode")
            records = column.convert_values(encoded.dictionary)
            is_present = ~records["is_missing"]
            values, present_ranks = np.unique(records["value"][is_present], return_inverse=True)
            value_ranks = np.full(len(records), len(values))  # No query's range includes the rank of a missing value.
            value_ranks[is_present] = present_ranks
            pairs = ranks * (len(values) + 1) + value_ranks[get_values(encoded.indices)]
            distinct_pairs, ranks = np.unique(pairs, return_inverse=True)
            self._levels.append((values, distinct_pairs))
            if not column.is_before:
                self.partitions = ranks
        self.keys = (ranks + 1).astype(np.uint32)

    def find_ranges(self, filter_values: Sequence[np.ndarray]) -> KeyRanges:
        """Return the keys that each query may find, given the result of `convert_values` for each column."""
        lows = np.zeros(len(filter_values[0]), np.int64)
        highs = lows + 1
        for column, records, (values, pairs) in zip(self._columns, filter_values, self._levels, strict=True):
            first, last = (values.searchsorted(records["value"], side) for side in ("left", "right"))
            start, stop = (
                np.where(records["remainder"] > 0, last, first),
                np.where(records["remainder"] < 0, first, last),
            )
            if column.is_before:
                start, stop = np.zeros_like(start), start
            is_possible, offsets = (lows < highs) & ~records["is_missing"], lows * (len(values) + 1)
            lows, highs = (pairs.searchsorted(offsets + rank) for rank in (start, stop))
            is_possible &= lows < highs
            lows, highs = lows * is_possible, highs * is_possible
        return KeyRanges(lows, highs)
