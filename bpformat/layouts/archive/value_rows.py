"""The rows of an archive with extended chunks. Reading some rows decodes only their chunks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from bpformat.core.batch import Batch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.row_source import RowSource, group_by_partition
from bpformat.core.segment import Segment
from bpformat.core.sizes import measure_values
from bpformat.layouts.archive.value_chunks import ValueChunkReader
from bpformat.layouts.validation import validate_batches, verify_batches
from bpformat.search.index import Index
from bpformat.tables.arrays import from_numpy
from bpformat.typing import Codes, IntArray, StrPath


class ValueArchiveRowSource(RowSource):
    """Groups the chunks into segments. A search keeps their codes and labels in memory, but no other values."""

    has_random_access = True

    def __init__(self, path: StrPath, metadata: DatasetMetadata, reader: ValueChunkReader, threads: int | None) -> None:
        super().__init__(metadata, int(reader.row_offsets[-1]), threads)
        self._path, self._reader, self._chunk_indices = path, reader, range(len(reader.row_offsets) - 1)

    @cached_property
    def segments(self) -> Sequence[Segment]:
        segment_indices = self._reader.row_offsets[:-1] // max(1, self.metadata.max_segment_rows // 2)
        groups = itertools.groupby(self._chunk_indices, segment_indices.__getitem__)
        return [_ChunkedSegment(self.metadata, self._reader, list(chunks), self.threads) for _, chunks in groups]

    def iter_batches(self) -> Iterator[Batch]:
        return validate_batches(self._path, self.metadata, self._reader.iter_batches(self._chunk_indices))

    def iter_columns(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        for columns in self._reader.iter_columns(self._chunk_indices):
            yield [columns[position] for position in positions]

    def verify(self) -> None:
        verify_batches(self._path, self)


class _ChunkedSegment(Segment):
    """Consecutive chunks, which are decoded when they are needed."""

    def __init__(
        self, metadata: DatasetMetadata, reader: ValueChunkReader, chunks: list[int], threads: int | None
    ) -> None:
        self._metadata, self._reader, self._chunks, self._threads = metadata, reader, chunks, threads
        self._row_offsets = reader.row_offsets[chunks[0] : chunks[-1] + 2] - reader.row_offsets[chunks[0]]
        self._last_take: tuple[np.ndarray, list[pa.Array]] | None = None
        super().__init__(int(self._row_offsets[-1]))

    @cached_property
    def index(self) -> Index:
        from bpformat.search.index_builder import build_index

        # The labels are decoded with the codes, and most searches need them.
        batches = [Batch(batch.codes, batch.ids, batch.labels) for batch in self._reader.iter_batches(self._chunks)]
        combined = Batch.concatenate(batches)
        self._column_cache.update(enumerate(combined.columns))
        return build_index(combined.codes, self._threads)

    def take_codes(self, row_indices: np.ndarray) -> Codes:
        if "index" in vars(self):
            return super().take_codes(row_indices)
        local_indices, order = group_by_partition(self._row_offsets, row_indices)
        batches = self._reader.iter_batches([self._chunks[index] for index in local_indices])
        pairs = zip(batches, local_indices.values(), strict=True)
        return np.concatenate([batch.codes[indices] for batch, indices in pairs])[order]

    def take_values(self, position: int, row_indices: np.ndarray) -> pa.Array:
        if position in self._column_cache:
            return super().take_values(position, row_indices)
        # Callers take the same rows from one column after another, and a chunk is decoded for all columns at once.
        if (last_take := self._last_take) is None or not np.array_equal(last_take[0], row_indices):
            last_take = self._last_take = row_indices, self._take_columns(row_indices)
        return last_take[1][position]

    def measure_rows(self, positions: Iterable[int], row_indices: np.ndarray) -> IntArray:
        row_bytes = sum(measure_values(self.take_values(position, row_indices)) for position in positions)
        return np.broadcast_to(row_bytes, len(row_indices))

    def _take_columns(self, row_indices: np.ndarray) -> list[pa.Array]:
        local_indices, order = group_by_partition(self._row_offsets, row_indices)
        chunks = self._reader.iter_columns([self._chunks[index] for index in local_indices])
        by_chunk = [
            [column.take(from_numpy(indices)) for column in columns]
            for columns, indices in zip(chunks, local_indices.values(), strict=True)
        ]
        return [pa.concat_arrays(arrays).take(from_numpy(order)) for arrays in zip(*by_chunk, strict=True)]

    def _load_column(self, position: int) -> pa.Array:
        if position == ID_COLUMN:
            return pa.concat_arrays(list(map(self._reader.read_ids, self._chunks)))
        if position in self._metadata.label_columns:
            _ = self.index
            return self._column_cache[position]
        positions, kept_positions = {position}, set(self._metadata.kept_columns)
        if not kept_positions.isdisjoint(self._column_cache):  # Each pass decodes all columns, so avoid one for each.
            positions |= kept_positions.difference(self._metadata.exact_features.values(), self._column_cache)
        chunks = [[columns[index] for index in positions] for columns in self._reader.iter_columns(self._chunks)]
        self._column_cache.update(zip(positions, map(pa.concat_arrays, zip(*chunks, strict=True)), strict=True))
        return self._column_cache[position]
