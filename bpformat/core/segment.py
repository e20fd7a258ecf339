"""Segments: consecutive rows that share one search index."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import split_range
from bpformat.core.batch import Batch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.sizes import compute_batch_rows, measure_values, split_by_bytes
from bpformat.search.index import Index, SlotRows
from bpformat.tables.arrays import decode_dictionary, from_numpy, get_null_mask, get_values
from bpformat.typing import Codes, IntArray


def split_batches(row_count: int, metadata: DatasetMetadata) -> Iterator[np.ndarray]:
    """Split `range(row_count)` into arrays of row indices whose codes are small enough to read at once."""
    for row_range in split_range(row_count, compute_batch_rows(metadata.model.forest.code_bytes + 8)):
        yield np.arange(row_range.start, row_range.stop)


class Segment(ABC):
    """Rows that share one search index. The index and each column are loaded on first use.

    Row indices count only the live rows. Stored row indices count the deleted rows too.
    """

    is_full = False
    """Whether the segment is known to have ended at the byte limit of its columns."""

    def __init__(self, stored_row_count: int) -> None:
        self.stored_row_count = stored_row_count
        self._column_cache: dict[int, pa.Array] = {}

    @property
    @abstractmethod
    def index(self) -> Index: ...

    @abstractmethod
    def _load_column(self, position: int) -> pa.Array: ...

    @property
    def live_rows(self) -> np.ndarray | None:
        """The stored row indices of the live rows, or None if no row is deleted."""
        return None

    def __len__(self) -> int:
        return self.stored_row_count if self.live_rows is None else len(self.live_rows)

    @cached_property
    def live_slot_rows(self) -> SlotRows:
        """The index's `slot_rows` without the deleted rows, as row indices."""
        if self.live_rows is None:
            return self.index.slot_rows
        is_live = np.zeros(self.stored_row_count, bool)
        is_live[self.live_rows] = True
        slot_rows = self.index.slot_rows.filter_rows(is_live)
        return SlotRows(slot_rows.offsets, (np.cumsum(is_live, dtype=np.uint32) - np.uint32(1))[slot_rows.rows])

    def to_stored_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return row_indices if self.live_rows is None else self.live_rows[row_indices]

    def read_stored_column(self, position: int) -> pa.Array:
        """Return a column including its deleted rows. It may be dictionary-encoded."""
        if position not in self._column_cache:
            self._column_cache[position] = self._load_column(position)
        return self._column_cache[position]

    def read_column(self, position: int) -> pa.Array:
        """Return the live rows of a column. It may be dictionary-encoded."""
        column = self.read_stored_column(position)
        return column if self.live_rows is None else column.take(from_numpy(self.live_rows))

    def take_values(self, position: int, row_indices: np.ndarray) -> pa.Array:
        return self.take_stored_values(position, self.to_stored_rows(row_indices))

    def take_stored_values(self, position: int, stored_rows: np.ndarray) -> pa.Array:
        return decode_dictionary(self.read_stored_column(position).take(from_numpy(stored_rows)))

    def measure_rows(self, positions: Iterable[int], row_indices: np.ndarray) -> IntArray:
        """Return the decoded size in bytes of each row's values in the columns at `positions`."""
        stored_rows = self.to_stored_rows(row_indices)
        row_bytes = sum(measure_values(self.read_stored_column(position), stored_rows) for position in positions)
        return np.broadcast_to(row_bytes, len(row_indices))

    def take_codes(self, row_indices: np.ndarray) -> Codes:
        return self.index.take_row_codes(self.to_stored_rows(row_indices))

    def find_rows(self, unique_ids: pa.Array) -> np.ndarray:
        """Return the row index of each id, or -1 if the segment does not contain it."""
        import pyarrow.compute as pc

        id_indices = pc.index_in(self.read_column(ID_COLUMN), unique_ids)
        matching_rows = np.flatnonzero(~get_null_mask(id_indices))
        row_indices = np.full(len(unique_ids), -1)
        row_indices[get_values(id_indices)[matching_rows]] = matching_rows
        return row_indices

    def iter_columns(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Yield some columns in batches of bounded size."""
        for block in split_range(len(self), compute_batch_rows(8)):
            row_indices = np.arange(block.start, block.stop)
            for row_range in split_by_bytes(self.measure_rows(positions, row_indices)):
                yield [self.take_values(position, row_indices[row_range]) for position in positions]

    def iter_batches(self, metadata: DatasetMetadata) -> Iterator[Batch]:
        positions = range(len(metadata.fields))
        for row_indices in split_batches(len(self), metadata):
            for row_range in split_by_bytes(self.measure_rows(positions, row_indices)):
                columns = [self.take_values(position, row_indices[row_range]) for position in positions]
                yield Batch.from_columns(self.take_codes(row_indices[row_range]), columns, len(metadata.targets))
        vars(self.index).pop("row_slots", None)  # A pass over a file then caches this array for one segment only.


class InMemorySegment(Segment):
    """A batch whose index is built on first use."""

    def __init__(self, batch: Batch, threads: int | None) -> None:
        super().__init__(len(batch))
        self._batch, self._columns, self._threads = batch, batch.columns, threads

    @cached_property
    def index(self) -> Index:
        from bpformat.search.index_builder import build_index

        return build_index(self._batch.codes, self._threads)

    def take_codes(self, row_indices: np.ndarray) -> Codes:
        return self._batch.codes[row_indices]

    def _load_column(self, position: int) -> pa.Array:
        return self._columns[position]
