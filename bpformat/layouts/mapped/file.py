"""Reading and writing the mapped layout, whose segments are searched directly in the memory map."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from bpformat import container
from bpformat._utils.validation import is_integer_in_range
from bpformat.container import Snapshot
from bpformat.core.batch import Batch, rebatch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.model import arrays_to_bytes
from bpformat.core.row_source import RowSource
from bpformat.errors import attribute_corruption_to, check_integrity, parse_as
from bpformat.forest.structure import Forest
from bpformat.layouts.class_counts import ClassCounter
from bpformat.layouts.mapped.id_lookup import compute_sorted_hashes
from bpformat.layouts.mapped.merged_segment import merge_trailing_segments
from bpformat.layouts.mapped.segment import MappedSegment, write_segment
from bpformat.layouts.metadata import get_reader_flags, read_metadata, write_metadata
from bpformat.layouts.validation import check_unique_ids
from bpformat.tables.arrays import get_values
from bpformat.typing import IntArray, StrPath


def write_mapped(
    path: StrPath,
    metadata: DatasetMetadata,
    batches: Iterable[Batch],
    *,
    overwrite: bool = False,
    threads: int | None = None,
) -> None:
    class_counter = ClassCounter.for_new_file(metadata)
    batches = class_counter.count_batches(batches)
    with container.create_container(path, overwrite=overwrite, growable=True, threads=threads) as writer:
        segment_batches = rebatch(batches, metadata.max_segment_rows)
        # Unlike a loop variable, `map` frees each batch before the next one is built.
        segment_records = list(map(partial(write_segment, writer, metadata, threads=threads), segment_batches))
        row_count = sum(record["rows"] for record in segment_records)
        metadata_record = write_metadata(writer, class_counter.apply_to(metadata), row_count, pack_forest)
        writer.commit({"layout": "mapped", **metadata_record, "segments": segment_records}, get_reader_flags(metadata))


def read_mapped(snapshot: Snapshot, threads: int | None = None) -> "MappedRowSource":
    with attribute_corruption_to(snapshot.path):
        metadata, row_count = read_metadata(snapshot, unpack_forest)
        return MappedRowSource(snapshot, metadata, row_count, threads)


def pack_forest(forest: Forest) -> bytes:
    return container.pack_record([forest.depth, arrays_to_bytes(forest.to_arrays())])


def unpack_forest(data: np.ndarray) -> Forest:
    return Forest.from_arrays(*container.unpack_record(data))


class MappedRowSource(RowSource):
    """The rows of a mapped file.

    `stored_segments` are the segments in the file. Queries use `segments`, where the small trailing ones are merged.
    """

    has_random_access = True

    def __init__(self, snapshot: Snapshot, metadata: DatasetMetadata, row_count: int, threads: int | None) -> None:
        super().__init__(metadata, row_count, threads)
        self._path = snapshot.path
        with parse_as("manifest"):
            records = snapshot.manifest["segments"]
            check_integrity(isinstance(records, list), f"'segments' must be a list, got {type(records).__name__}")
            # Shared sections would let a small file declare any number of rows.
            index_sections = {record["index"]["rows"] for record in records}
            check_integrity(len(index_sections) == len(records), "two segments share an index")
            self.stored_segments = [MappedSegment(snapshot, metadata, record) for record in records]
            if metadata.id is None:
                self._assign_id_ranges()
        live_row_count = sum(map(len, self.stored_segments))
        check_integrity(live_row_count == row_count, f"the segments have {live_row_count} rows, expected {row_count}")
        self.segments = merge_trailing_segments(self.stored_segments, metadata.model.forest.code_bytes, threads)

    def _assign_id_ranges(self) -> None:
        stop_id = self.metadata.next_id
        for segment in reversed(self.stored_segments):
            first_id = segment.record["ids"]["first"]
            check_integrity(
                is_integer_in_range(first_id, 0, stop_id - segment.stored_row_count),
                "automatic id ranges overlap or exceed next_id",
            )
            segment.id_range = range(first_id, stop_id)
            stop_id = first_id

    def iter_batches(self) -> Iterator[Batch]:
        for segment in self.stored_segments:
            yield from segment.iter_batches(self.metadata)

    def iter_columns(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        for segment in self.stored_segments:
            yield from segment.iter_columns(positions)

    def locate_ids(self, ids: pa.Array) -> list[IntArray]:
        """Return, for each stored segment, the stored indices of the live rows that have one of the distinct `ids`.

        The id column of a segment that cannot contain any of `ids` is not read.
        """
        if self.metadata.id is None:
            matches = [segment.locate_automatic_ids(get_values(ids)) for segment in self.stored_segments]
        else:
            hashes = compute_sorted_hashes(ids)
            matches = [segment.locate_explicit_ids(ids, hashes) for segment in self.stored_segments]
        return [
            np.setdiff1d(row_indices, segment.deleted_rows) if len(row_indices) else row_indices
            for segment, row_indices in zip(self.stored_segments, matches, strict=True)
        ]

    def verify(self) -> None:
        with attribute_corruption_to(self._path):
            for segment in self.stored_segments:
                segment.verify()
            if self.metadata.id:
                check_unique_ids(self.read_column(ID_COLUMN))
