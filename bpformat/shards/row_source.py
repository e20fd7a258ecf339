"""The rows of several shards as one row source."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap

import numpy as np
import pyarrow as pa

from bpformat.core.batch import Batch
from bpformat.core.classes import has_other_forms, list_classes, replace_labels
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.core.segment import Segment
from bpformat.core.statistics import mark_partial
from bpformat.search.index import Index
from bpformat.shards.compatibility import LabelAliases
from bpformat.shards.shard import Shard, are_ids_ordered
from bpformat.tables.arrays import decode_array, from_numpy, get_values
from bpformat.tables.field import Field
from bpformat.typing import Codes, IntArray, Record


def merge_metadata(first_shard: DatasetMetadata, description: Record) -> DatasetMetadata:
    """Return the first shard's metadata with the fields and counts of the merged `description`."""
    is_partial = (description["columns"] or {}).get("partial")
    return replace(
        first_shard,
        columns=mark_partial(first_shard.columns) if is_partial else first_shard.columns,
        targets=tuple(map(Field.from_record, description["targets"])),
        id=description["id"] and Field.from_record(description["id"]),
        kept=tuple(map(Field.from_record, description["kept"])),
        missing_labels=description["missing_labels"],
        unsampled_missing=tuple(description["unsampled_missing"]),
        class_counts=description["class_counts"],
        next_id=description["next_id"],
        source_bytes=description["source_bytes"],
    )


class ShardedRowSource(RowSource):
    """Concatenates the row sources of shards, with the ids, types and label forms of the entire dataset."""

    def __init__(
        self,
        metadata: DatasetMetadata,
        shards: Sequence[Shard],
        sources: Sequence[RowSource],
        threads: int | None,
        find_aliases: Callable[[], LabelAliases],
    ) -> None:
        super().__init__(metadata, sum(shard.row_count for shard in shards), threads)
        self.shards, self.sources, self._find_aliases = shards, sources, find_aliases
        self._are_ids_ordered = are_ids_ordered(shards)
        self.has_random_access = all(source.has_random_access for source in sources)

    @property
    def ids_are_row_indices(self) -> bool:
        return self._are_ids_ordered and super().ids_are_row_indices

    @cached_property
    def segments(self) -> Sequence[Segment]:
        # Segments must not reference `self`: a cycle would keep the files mapped until garbage collection.
        return [
            _ShardSegment(segment, converter)
            for source, converter in zip(self.sources, self._converters, strict=True)
            for segment in source.segments
        ]

    def iter_batches(self) -> Iterator[Batch]:
        for index in range(len(self.shards)):
            yield from self._iter_shard_batches(index)

    def iter_columns(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        for source, converter in zip(self.sources, self._converters, strict=True):
            for columns in source.iter_columns(positions):
                yield list(map(converter.convert, positions, columns, strict=True))

    def iter_batches_by_id(self) -> Iterator[Batch]:
        """Iterate in the order that a single file requires, in which automatic ids increase."""
        if self._are_ids_ordered:
            yield from self.iter_batches()
            return
        iterators = list(map(self._iter_shard_batches, range(len(self.shards))))
        # A lower bound of each shard's remaining ids, its index, and the rest of its current batch.
        heap: list[tuple[int, int, Batch | None]] = sorted(
            (shard.id_offset, index, None) for index, shard in enumerate(self.shards)
        )
        while heap:
            _, index, batch = heapq.heappop(heap)
            if not (batch := batch or next(iterators[index], None)):
                continue
            ids = get_values(batch.ids)
            if row_count := int(ids.searchsorted(heap[0][0], "right")) if heap else len(ids):
                yield batch[:row_count]
            min_id = int(ids[min(row_count, len(ids) - 1)])
            heapq.heappush(heap, (min_id, index, batch[row_count:]))

    def verify(self) -> None:
        for source in self.sources:
            source.verify()

    @cached_property
    def _converters(self) -> list["_ColumnConverter"]:
        return [_ColumnConverter(self.metadata, shard.id_offset, self._find_aliases) for shard in self.shards]

    def _iter_shard_batches(self, index: int) -> Iterator[Batch]:
        for batch in filter(len, self.sources[index].iter_batches()):
            columns = list(starmap(self._converters[index].convert, enumerate(batch.columns)))
            yield Batch.from_columns(batch.codes, columns, len(batch.labels))


class _ColumnConverter:
    """Converts the columns of one shard to those of the dataset."""

    def __init__(self, metadata: DatasetMetadata, id_offset: int, find_aliases: Callable[[], LabelAliases]) -> None:
        self._metadata, self._id_offset, self._find_aliases = metadata, id_offset, find_aliases

    def convert(self, position: int, column: pa.Array) -> pa.Array:
        field = self._metadata.fields[position]
        if position == ID_COLUMN and self._id_offset:
            return from_numpy(get_values(decode_array(column)) + self._id_offset)
        if field.type == "text" and position in self._metadata.label_columns:
            needs_aliases = any(map(has_other_forms, list_classes([column])))  # Finding them reads every shard.
            return replace_labels(column, self._find_aliases().get(position, {})) if needs_aliases else column
        value_type = column.type.value_type if isinstance(column, pa.DictionaryArray) else column.type
        return field.cast_column(column) if field.is_number and value_type != field.arrow_type else column


class _ShardSegment(Segment):
    """A shard's segment, with converted columns."""

    def __init__(self, segment: Segment, converter: _ColumnConverter) -> None:
        super().__init__(segment.stored_row_count)
        self._segment, self._converter = segment, converter

    def __len__(self) -> int:
        return len(self._segment)

    @property
    def index(self) -> Index:
        return self._segment.index

    @cached_property
    def live_rows(self) -> np.ndarray | None:
        return self._segment.live_rows

    def take_codes(self, row_indices: np.ndarray) -> Codes:
        return self._segment.take_codes(row_indices)

    def take_values(self, position: int, row_indices: np.ndarray) -> pa.Array:
        if position in self._column_cache:
            return super().take_values(position, row_indices)
        return self._converter.convert(position, self._segment.take_values(position, row_indices))

    def measure_rows(self, positions: Iterable[int], row_indices: np.ndarray) -> IntArray:
        return self._segment.measure_rows(positions, row_indices)

    def _load_column(self, position: int) -> pa.Array:
        return self._converter.convert(position, self._segment.read_stored_column(position))
