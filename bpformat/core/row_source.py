"""Access to the rows of a dataset, independent of where they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any, Self

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.core.batch import Batch, rebatch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.segment import InMemorySegment, Segment
from bpformat.core.sizes import split_by_bytes
from bpformat.tables.arrays import decode_dictionary, from_numpy, get_null_mask, get_values
from bpformat.typing import Codes, IntArray


def group_by_partition(offsets: np.ndarray, row_indices: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return the local row indices by partition, and the permutation that restores the requested order."""
    partitions = np.searchsorted(offsets, row_indices, "right") - 1
    by_partition = np.argsort(partitions, kind="stable")
    order = np.empty_like(by_partition)
    order[by_partition] = np.arange(len(row_indices))
    local_indices = (row_indices - offsets[partitions])[by_partition]
    groups = np.split(local_indices, np.cumsum(np.bincount(partitions))[:-1])
    return {index: group for index, group in enumerate(groups) if len(group)}, order


class RowReader(ABC):
    """Reads rows that are split into consecutive partitions: local segments, or shards on remote workers.

    A partition has the methods `read_column`, `take_values`, `measure_rows`, `take_codes` and `find_rows`, with local
    row indices.
    """

    is_remote = False
    has_random_access = False
    """Whether `take_values` reads only the parts that have its rows, and does not decode the rest into memory."""

    def __init__(self, metadata: DatasetMetadata, row_count: int, threads: int | None = None) -> None:
        self.metadata, self.row_count, self.threads = metadata, row_count, threads

    @abstractmethod
    def iter_batches(self) -> Iterator[Batch]:
        """Iterate over every live row, in order and in bounded memory."""

    @property
    @abstractmethod
    def partition_offsets(self) -> np.ndarray:
        """The index of each partition's first row, followed by the row count."""

    @abstractmethod
    def _call_partitions(self, calls: Mapping[int, methodcaller]) -> list[Any]:
        """Apply each call to the partition with that index, and return the results in order."""

    @property
    def ids_are_row_indices(self) -> bool:
        return self.metadata.id is None and self.metadata.next_id == self.row_count

    def iter_columns(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Iterate like `iter_batches` over some columns only, which a layout may do without reading the codes."""
        for batch in self.iter_batches():
            columns = batch.columns
            yield [columns[position] for position in positions]

    def read_column(self, position: int) -> pa.Array:
        """Return the complete column at a position of `DatasetMetadata.fields`."""
        chunks = self._call_all_partitions(methodcaller("read_column", position))
        return self.metadata.fields[position].concatenate(list(map(decode_dictionary, chunks)))

    def iter_column_chunks(self, position: int) -> Iterator[pa.Array]:
        """Iterate over a column one partition at a time. The chunks may be dictionary-encoded."""
        for index in range(len(self.partition_offsets) - 1):
            yield from self._call_partitions({index: methodcaller("read_column", position)})

    def measure_rows(self, positions: Sequence[int], row_indices: np.ndarray) -> IntArray:
        """Return the decoded size in bytes of each row's values in the columns at `positions`."""
        local_indices, order = group_by_partition(self.partition_offsets, row_indices)
        calls = {index: methodcaller("measure_rows", positions, indices) for index, indices in local_indices.items()}
        return np.concatenate([np.zeros(0, np.int64), *self._call_partitions(calls)])[order]

    def split_rows(self, row_indices: np.ndarray, extra_bytes: np.ndarray | int = 0) -> list[slice]:
        """Split `row_indices` into one or more ranges whose columns, plus `extra_bytes` per row, fit in a batch."""
        return split_by_bytes(self.measure_rows(range(len(self.metadata.fields)), row_indices) + extra_bytes)

    def iter_row_batches(self, row_indices: np.ndarray) -> Iterator[Batch]:
        """Yield the given rows in one or more batches of bounded size."""
        for row_range in self.split_rows(row_indices, self.metadata.model.forest.code_bytes):
            yield self.take_batch(row_indices[row_range])

    def take_values(self, position: int, row_indices: np.ndarray) -> pa.Array:
        if len(self.partition_offsets) == 2 and len(row_indices):  # Grouping would take longer than a few rows do.
            return self._call_partitions({0: methodcaller("take_values", position, row_indices)})[0]
        local_indices, order = group_by_partition(self.partition_offsets, row_indices)
        calls = {index: methodcaller("take_values", position, indices) for index, indices in local_indices.items()}
        return self.metadata.fields[position].concatenate(self._call_partitions(calls)).take(from_numpy(order))

    def take_codes(self, row_indices: np.ndarray) -> Codes:
        local_indices, order = group_by_partition(self.partition_offsets, row_indices)
        calls = {index: methodcaller("take_codes", indices) for index, indices in local_indices.items()}
        return np.concatenate([self.metadata.model.empty_codes, *self._call_partitions(calls)])[order]

    def take_batch(self, row_indices: np.ndarray) -> Batch:
        columns = [self.take_values(position, row_indices) for position in range(len(self.metadata.fields))]
        return Batch.from_columns(self.take_codes(row_indices), columns, len(self.metadata.targets))

    def find_rows(self, ids: pa.Array) -> np.ndarray:
        """Return the row index of each id, or -1 if there is no such row."""
        if self.ids_are_row_indices:
            values = get_values(ids)
            return np.where((values >= 0) & (values < self.row_count) & ~get_null_mask(ids), values, -1)
        import pyarrow.compute as pc

        unique_ids = ids.unique()
        row_indices = np.full(len(unique_ids), -1)
        results = self._call_all_partitions(methodcaller("find_rows", unique_ids))
        for local_indices, offset in zip(results, self.partition_offsets, strict=False):
            row_indices[local_indices >= 0] = local_indices[local_indices >= 0] + offset
        return row_indices[get_values(pc.index_in(ids, unique_ids))]

    def _call_all_partitions(self, call: methodcaller) -> list[Any]:
        return self._call_partitions(dict.fromkeys(range(len(self.partition_offsets) - 1), call))


class RowSource(RowReader):
    """Rows that this process can search. Its partitions are `segments`.

    A layout implements `iter_batches`, and overrides `segments` if it stores search indexes.
    """

    @cached_property
    def segments(self) -> Sequence[Segment]:
        batches = rebatch(self.iter_batches(), self.metadata.max_segment_rows)
        return [InMemorySegment(batch, self.threads) for batch in batches]

    @cached_property
    def partition_offsets(self) -> np.ndarray:
        return lengths_to_offsets(list(map(len, self.segments)))

    def verify(self) -> None:
        """Check the invariants that checksums do not cover."""
        for _ in self.iter_batches():
            pass

    def _call_partitions(self, calls: Mapping[int, methodcaller]) -> list[Any]:
        return [call(self.segments[index]) for index, call in calls.items()]


class InMemoryRowSource(RowSource):
    """Batches in memory. It is pickled without its search indexes."""

    def __init__(self, metadata: DatasetMetadata, batches: Iterable[Batch], threads: int | None = None) -> None:
        self._batches = list(batches)
        super().__init__(metadata, sum(map(len, self._batches)), threads)

    def __reduce__(self) -> tuple[type[Self], tuple[DatasetMetadata, list[Batch], int | None]]:
        return type(self), (self.metadata, self._batches, self.threads)

    def iter_batches(self) -> Iterator[Batch]:
        return iter(self._batches)
