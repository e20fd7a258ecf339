"""values.md, section 1: the attributes of a column."""

import itertools
from typing import NamedTuple

from ..errors import check_rule
from .streams import wrap

ATTRIBUTE_COUNT = 151
DICTIONARY, GRID, PLAIN = range(3)


class Column(NamedTuple):
    storage: int
    count: int  # type: ignore[assignment]
    has_nulls: int
    exception_count: int
    base: int
    divisor: int
    encoding: int
    is_float32: int
    fill: int
    key: int
    table_bits: int
    is_numeric: int
    mode: int
    match: int
    context_terms: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]
    linear_terms: list[tuple[int, ...]]
    entries: list[int]
    indices: list[int]

    @property
    def specials(self) -> int:
        return self.has_nulls + self.exception_count

    @property
    def size(self) -> int:
        return self.specials + self.count

    def get_number(self, index: int) -> int:
        return self.entries[index] if self.entries else wrap(self.base + index)


def parse_column(attributes: list[int], number: int, row_count: int, is_text: bool) -> Column:
    """Validate the attributes from `storage` on. The column's entries and indices are still empty."""
    groups = (attributes[14:78], 4), (attributes[78:84], 3), (attributes[84:], 4)
    terms = [list(itertools.batched(values, length, strict=True)) for values, length in groups]
    column = Column._make([*attributes[:14], *terms, [], []])
    check_rule(column.storage in (DICTIONARY, PLAIN if is_text else GRID), "invalid storage")
    ranges = [
        (column.count, 0, (row_count, 2**56, 1)[column.storage]),
        (column.has_nulls, 0, 1),
        (column.exception_count, 0, 0 if is_text else row_count),
        (column.encoding, 0, 90),
        (column.is_float32, 0, 1),
        (column.fill, 0, max(column.count - 1, 0)),
        (column.key, 0, number),
        (column.table_bits, 0, 18),
        (column.is_numeric, 0, min(column.count, 1)),
        (column.mode, 0, column.count),
        (column.match, 0, 3 * column.is_numeric),
    ]
    for source, lag, shift, mask in column.context_terms:
        ranges += [(source, -3, number), (abs(lag), 0, 2**20), (shift, 0, 63), (mask, 0, 511)]
    for view, shift, _ in column.outputs:
        ranges += [(view, 0, 3), (shift, 0, 63)]
    for source, lag, view, _ in column.linear_terms:
        ranges += [(source, 0, number), (abs(lag), 0, 2**20), (view, 0, 3)]
    for value, minimum, maximum in ranges:
        check_rule(minimum <= value <= maximum, f"an attribute must be from {minimum} to {maximum}, got {value}")
    check_rule(column.size > 0 or row_count == 0, "a column must have an index")
    return column
