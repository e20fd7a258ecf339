"""Selection of the categories that a feature stores, from the value counts of its column."""

from typing import NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.tables.arrays import ArrowArray, from_numpy, get_values
from bpformat.tables.field import Field, RecordValue, to_record_values

_MAX_CATEGORIES = 1 << 18
_MAX_COUNTED_VALUES = 1 << 20
_MAX_LOW_CARDINALITY = 32
_MAX_SINGLETON_CATEGORIES = 8
_MAX_CATEGORY_LENGTH = 60


class ValueCounts(NamedTuple):
    """The distinct values of a column. To bound memory, `add` forgets the rarest, which then count as singletons."""

    values: ArrowArray
    counts: np.ndarray
    cell_count: int
    """The number of non-missing cells."""

    @classmethod
    def from_array(cls, array: pa.Array) -> Self:
        values, counts = array.drop_null().value_counts().flatten()
        return cls(values, get_values(counts), len(array) - array.null_count)

    @property
    def singleton_count(self) -> int:
        return self.cell_count - int(self.counts[self.counts > 1].sum())

    def add(self, array: pa.Array) -> "ValueCounts":
        other = self.from_array(array)
        encoded = pa.concat_arrays([self.values, other.values]).dictionary_encode()
        values = encoded.dictionary
        counts = np.bincount(get_values(encoded.indices), np.append(self.counts, other.counts)).astype(np.int64)
        if len(values) > _MAX_COUNTED_VALUES:
            indices = np.argsort(-counts, kind="stable")[: _MAX_COUNTED_VALUES // 2]
            values, counts = values.take(from_numpy(indices)), counts[indices]
        return ValueCounts(values, counts, self.cell_count + other.cell_count)


def is_representative(sample_counts: ValueCounts) -> bool:
    """Return whether a sample has the categories of all but about 0.01% of the rows, by Good-Turing estimation."""
    singleton_count = sample_counts.singleton_count
    return singleton_count <= _MAX_SINGLETON_CATEGORIES and (singleton_count + 1) * 10_000 <= sample_counts.cell_count


def is_free_text(value_counts: ValueCounts, max_singleton_fraction: float = 0.5) -> bool:
    """Return whether the values of a text column are long, or mostly occur once."""
    values, _, cell_count = value_counts
    is_long_text = (
        len(values) > _MAX_LOW_CARDINALITY
        and pc.mean(pc.binary_length(cast(pa.LargeStringArray, values))).as_py() > _MAX_CATEGORY_LENGTH
    )
    is_unique = cell_count >= 5 and len(values) == cell_count
    is_mostly_unique = cell_count >= 12 and value_counts.singleton_count > cell_count * max_singleton_fraction
    return is_long_text or is_unique or is_mostly_unique


def select_categories(
    field: Field, value_counts: ValueCounts, is_declared_categorical: bool
) -> tuple[tuple[RecordValue, ...], int]:
    """Return the categories to store, and the number of cells that have any other value."""
    values, counts, cell_count = value_counts
    if field.dtype_kind == "ordered":
        declared = field.drop_unused_categories([values]).categories
        return tuple(dict.fromkeys([*declared, *sorted(to_record_values(values))])), 0
    # Values that occur once carry little signal, and numerous or long ones are likely to be personal free text.
    may_be_private = value_counts.singleton_count > _MAX_SINGLETON_CATEGORIES or any(
        len(str(value)) > _MAX_CATEGORY_LENGTH for value in to_record_values(values.filter(from_numpy(counts == 1)))
    )
    indices = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    if may_be_private and not is_declared_categorical:
        indices = indices[counts[indices] > 1]
    return tuple(sorted(to_record_values(values.take(from_numpy(indices))))), cell_count - int(counts[indices].sum())
