"""The encoder's search for columns that are functions of another column."""

from collections.abc import Iterator, Sequence

import numpy as np

from bpformat.layouts.archive.values.column import Column, Storage

HIDDEN = -1
"""The field index of a column that only serves as the key of others."""

_MIN_ONE_HOT_SIZE = 3
_MAX_KEY_COUNT = 256
_MAX_KEY_DISTANCE = 16


def arrange_columns(columns: Sequence[Column]) -> list[tuple[int, Column]]:
    """Return the columns in coding order, each with its field index, and set their `key_distance`."""
    arranged: list[tuple[int, Column]] = []
    for group in _group_one_hot(columns):
        if len(group) >= _MIN_ONE_HOT_SIZE:
            key = Column(count=len(group) + 1, indices=np.zeros_like(columns[0].indices))
            arranged.append((HIDDEN, key))
            for distance, field_index in enumerate(group, 1):
                key.indices[columns[field_index].indices > 0] = columns[field_index].key_distance = distance
                arranged.append((field_index, columns[field_index]))
        else:
            for field_index in group:
                earlier = [column for _, column in arranged[-_MAX_KEY_DISTANCE:]]
                columns[field_index].key_distance = _find_key_distance(columns[field_index], earlier)
                arranged.append((field_index, columns[field_index]))
    return arranged


def build_lookup_table(key: Column, column: Column, rows: slice = slice(None)) -> np.ndarray:
    """Return an index of `column` for each index of `key`, both counted from the lowest."""
    table = np.zeros(key.index_count, np.int64)
    table[key.indices[rows] + key.special_count] = column.indices[rows] + column.special_count
    return table


def apply_lookup_table(table: np.ndarray, key: Column, column: Column, rows: slice = slice(None)) -> np.ndarray:
    return (table - column.special_count)[key.indices[rows] + key.special_count]


def _group_one_hot(columns: Sequence[Column]) -> Iterator[list[int]]:
    """Partition the field indices into ranges in which at most one binary column is set in each row."""
    group: list[int] = []
    is_taken = None
    for field_index, column in enumerate(columns):
        is_binary = column.storage == Storage.DICTIONARY and column.count <= 2 and not column.special_count
        is_set = column.indices > 0 if is_binary else None
        if is_set is None or is_taken is None or (is_set & is_taken).any() or len(group) >= len(is_set) - 1:
            yield from [group] * bool(group)
            group, is_taken = [field_index], is_set
        else:
            group.append(field_index)
            is_taken |= is_set
    yield from [group] * bool(group)


def _find_key_distance(column: Column, earlier: Sequence[Column]) -> int:
    """Return the distance to the nearest small column that determines `column`, or 0."""
    row_count = len(column.indices)
    sample = slice(None, None, row_count // 512 + 1)
    for distance, key in enumerate(reversed(earlier), 1):
        is_small = 1 < column.index_count <= key.index_count <= min(_MAX_KEY_COUNT, row_count // 8)
        if is_small and _is_function(key, column, sample) and _is_function(key, column, slice(None)):
            return distance
    return 0


def _is_function(key: Column, column: Column, rows: slice) -> bool:
    table = build_lookup_table(key, column, rows)
    return np.array_equal(apply_lookup_table(table, key, column, rows), column.indices[rows])
