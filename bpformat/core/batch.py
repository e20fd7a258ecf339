"""Batches of encoded rows."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.core import sizes
from bpformat.typing import Codes, IntArray


@dataclass(frozen=True)
class Batch:
    """Consecutive encoded rows. The Arrow arrays have the types of `DatasetMetadata.fields`."""

    codes: Codes
    ids: pa.Array
    labels: Sequence[pa.Array] = ()
    """One array for each target."""
    kept: Sequence[pa.Array] = ()
    incomplete_features: Sequence[int] = ()
    """The features that have a missing value. Codes do not determine them, so only a newly encoded batch has any."""

    @classmethod
    def from_columns(cls, codes: Codes, columns: Sequence[pa.Array], target_count: int) -> Self:
        """Build a batch from arrays in the order of `columns`."""
        ids, *others = columns
        return cls(codes, ids, others[:target_count], others[target_count:])

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join one or more batches."""
        if len(batches) == 1:
            return batches[0]
        columns = [pa.concat_arrays(chunks) for chunks in zip(*(batch.columns for batch in batches), strict=True)]
        return cls.from_columns(np.concatenate([batch.codes for batch in batches]), columns, len(batches[0].labels))

    @property
    def columns(self) -> list[pa.Array]:
        """The ids, labels and kept columns, in the order of `DatasetMetadata.fields`."""
        return [self.ids, *self.labels, *self.kept]

    def measure_rows(self) -> IntArray:
        """Return the size in bytes of each row's columns."""
        return np.broadcast_to(sum(map(sizes.measure_values, self.columns)), len(self))

    @property
    def column_bytes(self) -> int:
        return int(self.measure_rows().sum())

    @property
    def is_full(self) -> bool:
        """Whether the columns reach the byte limit of a segment."""
        return self.column_bytes >= sizes.MAX_SEGMENT_COLUMN_BYTES

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row_range: slice) -> Self:
        return self.from_columns(
            self.codes[row_range], [column[row_range] for column in self.columns], len(self.labels)
        )


def rebatch(batches: Iterable[Batch], row_count: int, max_bytes: int | None = None) -> Iterator[Batch]:
    """Regroup rows, so that a file's bytes do not depend on how its input was chunked.

    A batch ends after `row_count` rows, or at the row that brings its columns to `max_bytes`, which defaults to the
    limit of a segment.
    """
    max_bytes = max_bytes or sizes.MAX_SEGMENT_COLUMN_BYTES
    pending: list[Batch] = []
    row_capacity, byte_capacity = row_count, max_bytes
    for batch in batches:
        offsets = lengths_to_offsets(batch.measure_rows())
        while len(batch):
            length = min(
                len(batch), row_capacity, int(offsets.searchsorted(min(int(offsets[0]) + byte_capacity, sys.maxsize)))
            )
            pending.append(batch[:length])
            row_capacity, byte_capacity = row_capacity - length, byte_capacity - int(offsets[length] - offsets[0])
            batch, offsets = batch[length:], offsets[length:]
            if not row_capacity or byte_capacity <= 0:
                pending, row_capacity, byte_capacity = [Batch.concatenate(pending)], row_count, max_bytes
                yield pending.pop()  # Keeps no reference, so the consumer can free the batch.
    if pending:
        pending = [Batch.concatenate(pending)]
        yield pending.pop()
