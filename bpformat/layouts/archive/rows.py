"""The rows of an archive with version 1 chunks. Reading some codes decodes their chunks and the first."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bpformat.container import Snapshot
from bpformat.core.batch import Batch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.row_source import RowSource, group_by_partition
from bpformat.core.segment import InMemorySegment, Segment
from bpformat.errors import attribute_corruption_to
from bpformat.layouts.archive.chunks import ChunkCoder, ChunkSections, compute_rows_per_chunk
from bpformat.layouts.validation import check_no_missing, validate_batches, verify_batches
from bpformat.search.index import Index
from bpformat.typing import Codes, Record


class ChunkReader(NamedTuple):
    """Decodes the chunks of one file."""

    snapshot: Snapshot
    metadata: DatasetMetadata
    chunks: list[Record]
    row_count: int
    threads: int | None

    def count_rows(self, index: int) -> int:
        rows_per_chunk = compute_rows_per_chunk(self.metadata)
        return min(rows_per_chunk, self.row_count - index * rows_per_chunk)

    def iter_batches(self, indices: Sequence[int]) -> Iterator[Batch]:
        """Decode the chunks with increasing `indices`. They depend on the model that the first chunk trains."""
        prefix = [0] if indices and indices[0] else []
        batches = ChunkCoder(self.metadata, self.threads).unpack(map(self._read_chunk, [*prefix, *indices]))
        validated = validate_batches(self.snapshot.path, self.metadata, batches)
        yield from islice(validated, len(prefix), None)

    def read_ids(self, index: int) -> pa.Array:
        with attribute_corruption_to(self.snapshot.path):
            [ids] = ChunkCoder(self.metadata, self.threads).unpack_columns(self._read_chunk(index), ["ids"])
            check_no_missing(self.metadata, ID_COLUMN, ids)
        return ids

    def _read_chunk(self, index: int) -> tuple[int, ChunkSections]:
        items = self.chunks[index].items()
        sections: ChunkSections = {
            name: value if type(value) is int else self.snapshot.read(value) for name, value in items
        }
        return self.count_rows(index), sections


class ArchiveRowSource(RowSource):
    """The rows of an archive, which are decoded again on each pass."""

    def __init__(self, reader: ChunkReader) -> None:
        super().__init__(reader.metadata, reader.row_count, reader.threads)
        self._reader, self._chunk_indices = reader, range(len(reader.chunks))

    @cached_property
    def segments(self) -> Sequence[Segment]:
        chunk_count = max(1, self.metadata.max_segment_rows // compute_rows_per_chunk(self.metadata))
        return [
            _LazySegment(self._reader, chunks) for chunks in batched(self._chunk_indices, chunk_count, strict=False)
        ]

    def iter_batches(self) -> Iterator[Batch]:
        return self._reader.iter_batches(self._chunk_indices)

    def verify(self) -> None:
        verify_batches(self._reader.snapshot.path, self)


class _LazySegment(Segment):
    """Consecutive chunks, which are all decoded once more than their ids or the codes of some are needed."""

    def __init__(self, reader: ChunkReader, chunks: Sequence[int]) -> None:
        self._reader, self._chunks, self._chunk_codes = reader, chunks, dict[int, Codes]()
        self._row_offsets = np.cumsum([0, *map(reader.count_rows, chunks)])
        super().__init__(int(self._row_offsets[-1]))

    @cached_property
    def _decoded(self) -> InMemorySegment:
        return InMemorySegment(Batch.concatenate(list(self._reader.iter_batches(self._chunks))), self._reader.threads)

    @property
    def index(self) -> Index:
        return self._decoded.index

    def take_codes(self, row_indices: np.ndarray) -> Codes:
        local_indices, order = group_by_partition(self._row_offsets, row_indices)
        if "_decoded" in vars(self) or len(local_indices) == len(self._chunks):
            return self._decoded.take_codes(row_indices)
        if new_indices := [index for index in local_indices if index not in self._chunk_codes]:
            batches = self._reader.iter_batches([self._chunks[index] for index in new_indices])
            self._chunk_codes.update(zip(new_indices, (batch.codes for batch in batches), strict=True))
        codes = [self._chunk_codes[index][indices] for index, indices in local_indices.items()]
        return np.concatenate([self._reader.metadata.model.empty_codes, *codes])[order]

    def _load_column(self, position: int) -> pa.Array:
        if position == ID_COLUMN and "_decoded" not in vars(self):
            return pa.concat_arrays(list(map(self._reader.read_ids, self._chunks)))
        return self._decoded.read_stored_column(position)
