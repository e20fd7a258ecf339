"""Updates to a mapped file, with the segment merging and compaction that keep it small and fast."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bpformat import container
from bpformat._utils.progress import track_progress
from bpformat.container import ContainerWriter, Section, Snapshot, Transaction
from bpformat.container.section import find_sections, iter_leaves
from bpformat.container.superblock import EXTENSIONS_FLAG, GROWABLE
from bpformat.core.batch import Batch, rebatch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.model import Model
from bpformat.core.type_promotion import require_exact_as_floats
from bpformat.errors import Error, emit_notice, parse_as
from bpformat.layouts.class_counts import ClassCounter
from bpformat.layouts.description import validate_description
from bpformat.layouts.mapped.file import MappedRowSource, unpack_forest
from bpformat.layouts.mapped.patch import Patch, merge_patches
from bpformat.layouts.mapped.segment import (
    MappedSegment,
    SectionWriter,
    list_column_records,
    list_patch_records,
    write_patch,
    write_segment,
)
from bpformat.layouts.metadata import build_description, get_reader_flags, read_metadata, write_blend
from bpformat.tables.arrays import from_numpy, get_values
from bpformat.tables.field import Field
from bpformat.typing import IntArray, Record, StrPath

_TIER_RATIO = 8  # A segment is merged with the rows after it unless it is at least this many times larger.
_MIN_TIER_ROWS = 16  # A segment occupies at least one full block of codes, however few rows it has.
_MAX_SPACE_AMPLIFICATION = 1.35  # The ratio of file size to live bytes that triggers compaction.
_MODEL_KEYS = ("schema", "forest", "layers", "blend")

_model_cache: dict[bytes, Model] = {}  # The most recently loaded model, by the digest of its sections.


@contextmanager
def begin_update(path: StrPath, threads: int | None, check: Callable[[StrPath], None]) -> Iterator["MappedUpdate"]:
    """Acquire the writer lock and yield an update. Changes that the block does not commit are rolled back.

    `check` validates a rewritten file before it replaces this one.
    """
    with container.begin_transaction(path, threads=threads) as transaction:
        yield MappedUpdate(transaction, threads, check)


class MappedUpdate:
    """Pending changes to a mapped file. `row_source` shows the latest commit, and `metadata` the next one."""

    def __init__(self, transaction: Transaction, threads: int | None, check: Callable[[StrPath], None]) -> None:
        self._transaction, self._threads, self._check = transaction, threads, check
        self.path, self.has_committed = transaction.snapshot.path, False
        self.is_staged = False
        """Whether `commit` ends the update, and has no effect on the file until `apply_staged_state`."""
        self._reset_state(*_read_metadata_cached(transaction.snapshot))

    def _reset_state(self, metadata: DatasetMetadata, row_count: int) -> None:
        self.row_source = MappedRowSource(self._transaction.snapshot, metadata, row_count, self._threads)
        self.metadata, self._row_count = metadata, row_count
        self._segments = list(self.row_source.stored_segments)  # Those that no append has merged.
        self._records = [_copy_column_records(segment.record) for segment in self._segments]
        self._new_records: list[Record] = []
        self._appended_row_count = 0
        self._class_counter = ClassCounter(metadata.class_counts)
        # By position, the minimum and maximum of each appended, uncommitted batch of an integer column.
        self._appended_extremes = defaultdict[int, list[pa.Array]](list)

    def set_fields(self, fields: Iterable[Field]) -> None:
        """Promote column types or change categories. Existing segments record their type and are not rewritten."""
        fields = list(fields)
        for position, (old_field, new_field) in enumerate(zip(self.metadata.fields, fields, strict=True)):
            chunks = _iter_written_values(self.row_source, position)
            require_exact_as_floats(old_field, new_field, chain(chunks, self._appended_extremes[position]))
            if old_field.type != new_field.type:
                for record in chain(self._records, self._new_records):
                    column_record = list_column_records(record)[position]
                    for values_record in column_record, *column_record.get("patches", ()):
                        values_record.setdefault("type", old_field.type)
        self.metadata = self.metadata.replace_fields(fields)

    def cast_batch(self, batch: Batch) -> Batch:
        """Cast the columns of `batch` to the types in `metadata`."""
        columns = [field.cast_column(column) for field, column in zip(self.metadata.fields, batch.columns, strict=True)]
        return Batch.from_columns(batch.codes, columns, len(batch.labels))

    def append_batch(self, batch: Batch) -> None:
        """Append at most `max_segment_rows` rows that have the types in `metadata`.

        The first batch of a commit is merged with the small trailing segments, unless it fills a segment.
        """
        is_full = batch.is_full or len(batch) == self.metadata.max_segment_rows
        merged_segments = [] if self._new_records or is_full else self._select_segments_to_merge(len(batch))
        remaining_count = len(self._segments) - len(merged_segments)
        del self._segments[remaining_count:], self._records[remaining_count:]
        old_batches = chain.from_iterable(segment.iter_batches(self.row_source.metadata) for segment in merged_segments)
        batches = chain(map(self.cast_batch, old_batches), [batch])
        self._new_records += self._write_segments(self._transaction, batches)
        self._row_count += len(batch)
        self._appended_row_count += len(batch)
        self._class_counter.add_labels(batch.labels)
        for position, column in enumerate(batch.columns):
            if pa.types.is_integer(column.type):
                extremes = list(pc.min_max(column).as_py().values())
                self._appended_extremes[position].append(pa.array(extremes, column.type))

    def delete_rows(self, rows_per_segment: list[IntArray]) -> None:
        """Delete the rows that `row_source.locate_ids` returned, whose segments no append may have merged."""
        for index, stored_rows in enumerate(rows_per_segment):
            if len(stored_rows):
                self._count_classes(self._segments[index], stored_rows, {}, -1)
                self._segments[index] = self._segments[index].exclude_rows(stored_rows)
                self._row_count -= len(stored_rows)

    def set_values(self, ids: pa.Array, columns: Mapping[int, pa.Array]) -> None:
        """Set values in the rows that have one of `ids`. This must be the only change to the rows in its commit.

        `columns` is keyed by position and has the types in `metadata`. `ids` has the committed type.
        """
        for segment, record, rows in zip(self._segments, self._records, self.row_source.locate_ids(ids), strict=True):
            if not len(rows):
                continue
            stored_ids = segment.take_stored_values(ID_COLUMN, rows)
            order = from_numpy(get_values(pc.index_in(stored_ids, ids)))
            new_columns = {position: column.take(order) for position, column in columns.items()}
            if not columns.keys().isdisjoint(self.metadata.label_columns):
                self._count_classes(segment, rows, {}, -1)
                self._count_classes(segment, rows, new_columns, 1)
            for position, values in new_columns.items():
                self._write_patch(segment, list_column_records(record)[position], position, Patch(rows, values))

    @property
    def source_bytes(self) -> int | None:
        """The source size of the committed rows that are not deleted."""
        committed, remaining_count = self.row_source, self._row_count - self._appended_row_count
        if not committed.row_count:
            return 0
        return (
            committed.metadata.source_bytes and committed.metadata.source_bytes * remaining_count // committed.row_count
        )

    def commit(self, **metadata_changes: Any) -> None:
        """Commit the pending changes, and replace the given attributes of `metadata`."""
        metadata_changes.setdefault("source_bytes", self.source_bytes)
        metadata = replace(self._class_counter.apply_to(self.metadata), **metadata_changes)
        pairs = zip(self._segments, self._records, strict=True)
        records = [record | self._write_deletions(segment) for segment, record in pairs if len(segment)]
        entries = {"description": build_description(metadata, self._row_count), "segments": records + self._new_records}
        if self.is_staged:
            # Without the flag, release 1.0 would change the file and retain the stale staged state.
            self._transaction.commit(self._transaction.snapshot.manifest | {"staged": entries}, EXTENSIONS_FLAG)
            self.has_committed = True
        else:
            self._commit_entries(entries, metadata)
            self._reset_state(metadata, self._row_count)

    def apply_staged_state(self) -> None:
        """Make the staged state the file's own, unless that has been done."""
        snapshot = self._transaction.snapshot
        if "staged" in snapshot.manifest:
            entries = snapshot.manifest["staged"]
            with parse_as("staged state"):
                missing_labels = validate_description(entries["description"])["missing_labels"]
            self._commit_entries(entries, replace(self.metadata, missing_labels=missing_labels))
            self._reset_state(*_read_metadata_cached(self._transaction.snapshot))

    def _commit_entries(self, entries: Record, metadata: DatasetMetadata) -> None:
        manifest = self._transaction.snapshot.manifest | entries
        manifest.pop("staged", None)
        with parse_as("segment list"):
            has_patches = any(map(list_patch_records, entries["segments"]))
        self._transaction.commit(manifest, EXTENSIONS_FLAG if has_patches else get_reader_flags(metadata))
        self.has_committed = True

    def compact_if_needed(self) -> None:
        """Rewrite the file after a commit, if it has many unused bytes."""
        try:
            if self.has_committed and not self.is_staged and self.needs_compaction:
                self.rewrite(self.metadata)
        except (OSError, Error) as error:  # The update is already durable, so it must not be reported as failed.
            emit_notice(f"{self.path} was updated, but its unused bytes could not be reclaimed ({error}).")

    @property
    def needs_compaction(self) -> bool:
        """Whether the file is much larger than it would be after `rewrite`.

        Patches count as overhead. So do small segments other than the largest, which may only duplicate its codes.
        """
        snapshot, segments = self._transaction.snapshot, self.row_source.stored_segments
        model_bytes = _measure_sections(_get_model_record(snapshot))
        fixed_bytes = GROWABLE.body_start + snapshot.superblock.commit.manifest_length + model_bytes
        full_row_counts = (segment.stored_row_count for segment in segments if segment.is_full)
        capacity = min(full_row_counts, default=self.metadata.max_segment_rows)
        min_row_count = min(capacity // 2, max(map(len, segments), default=0))
        live_bytes = sum(
            (_measure_sections(segment.record) - sum(map(_measure_sections, list_patch_records(segment.record))))
            * len(segment)
            // segment.stored_row_count
            for segment in segments
            if len(segment) >= min_row_count
        )
        return snapshot.size > _MAX_SPACE_AMPLIFICATION * (fixed_bytes + live_bytes)

    def rewrite(self, metadata: DatasetMetadata) -> None:
        """Replace the file by the one that `write_mapped` would write for its live rows. This ends the update."""
        with self._transaction.rewrite(self._check) as writer:
            self._write_compacted(writer, metadata)
            self._reset_state(self.metadata, self._row_count)  # Drops the views of the map, as Windows requires.

    def _write_compacted(self, writer: ContainerWriter, metadata: DatasetMetadata) -> None:
        snapshot, segments = self._transaction.snapshot, self.row_source.stored_segments
        copied_segments = list(takewhile(self._is_compact, segments))
        rebuilt_segments = segments[len(copied_segments) :]
        with track_progress("Compacting", self._row_count) as advance:
            records = [_copy_sections(segment.record, snapshot, writer) for segment in copied_segments]
            advance(sum(map(len, copied_segments)))
            batches = chain.from_iterable(segment.iter_batches(metadata) for segment in rebuilt_segments)
            for record in self._write_segments(writer, batches):
                records.append(record)
                advance(record["rows"])
        model_record, new_sections = _get_model_record(snapshot), {}
        if metadata.model.schema != self.metadata.model.schema:
            del model_record["schema"]
            new_sections["schema"] = writer.add_section(container.pack_record(metadata.model.schema.to_record()))
        if (blend := metadata.blend) and blend is not self.metadata.blend:
            del model_record["blend"]
            new_sections["blend"] = write_blend(writer, blend)
        model_record = new_sections | _copy_sections(model_record, snapshot, writer)
        description = build_description(metadata, self._row_count)
        writer.commit(
            {"layout": "mapped", "description": description, **model_record, "segments": records},
            get_reader_flags(metadata),
        )

    def _is_compact(self, segment: MappedSegment) -> bool:
        """Return whether rebuilding `segment` would give the same bytes."""
        is_full = segment.is_full or segment.stored_row_count == self.metadata.max_segment_rows
        is_last = segment is self.row_source.stored_segments[-1]
        has_promoted_column = any("type" in record for record in list_column_records(segment.record))
        is_modified = segment.deletion_sections or has_promoted_column or list_patch_records(segment.record)
        return (is_full or is_last) and not is_modified

    def _select_segments_to_merge(self, new_row_count: int) -> list[MappedSegment]:
        """Return the trailing segments that are small relative to the rows after them and fit in one segment."""
        segments = self._segments
        start, row_count = len(segments), new_row_count
        while start and len(segments[start - 1]) < _TIER_RATIO * max(row_count, _MIN_TIER_ROWS):
            row_count += len(segments[start - 1])
            if row_count > self.metadata.max_segment_rows or segments[start - 1].is_full:
                break
            start -= 1
        return segments[start:]

    def _write_segments(self, writer: SectionWriter, batches: Iterable[Batch]) -> Iterator[Record]:
        for batch in rebatch(batches, self.metadata.max_segment_rows):
            yield write_segment(writer, self.metadata, batch, self._threads)

    def _count_classes(
        self, segment: MappedSegment, stored_rows: IntArray, new_columns: Mapping[int, pa.Array], weight: int
    ) -> None:
        """Count the labels of some rows: those in `new_columns`, or else the stored ones."""
        if self._class_counter.is_counting:
            labels = [
                new_columns[position] if position in new_columns else segment.take_stored_values(position, stored_rows)
                for position in self.metadata.label_columns
            ]
            self._class_counter.add_labels(labels, weight)

    def _write_deletions(self, segment: MappedSegment) -> Record:
        """Write the segment's uncommitted deletions, if any, and return the entry that lists all of them."""
        row_counts = [section.length // 4 for section in segment.deletion_sections]
        if not (new_count := segment.stored_row_count - len(segment) - sum(row_counts)):
            return {}
        start = _find_merge_start(row_counts, new_count)
        new_section = self._transaction.add_section(segment.deleted_rows[sum(row_counts[:start]) :])
        return {"deleted": [*segment.deletion_sections[:start], new_section]}

    def _write_patch(self, segment: MappedSegment, column_record: Record, position: int, patch: Patch) -> None:
        patches, field = segment.read_patches(position), self.metadata.fields[position]
        start = _find_merge_start([len(rows) for rows, _ in patches], len(patch.rows))
        merged = merge_patches([*(Patch(rows, field.cast_column(values)) for rows, values in patches[start:]), patch])
        column_record["patches"] = [*column_record.get("patches", [])[:start], write_patch(self._transaction, merged)]


def _find_merge_start(lengths: list[int], new_length: int) -> int:
    """Return the first of the trailing lists to merge with a new one: those less than twice as long, so few remain."""
    start = len(lengths)
    while start and lengths[start - 1] < 2 * new_length:
        start -= 1
        new_length += lengths[start]
    return start


def _copy_column_records(segment_record: Record) -> Record:
    """Return a record whose columns can be edited without changing what the committed segment reads."""

    def copy_column(record: Record) -> Record:
        return record | ({"patches": list(map(dict, record["patches"]))} if "patches" in record else {})

    columns = {key: list(map(copy_column, segment_record[key])) for key in ("labels", "kept")}
    return segment_record | columns | {"ids": dict(segment_record["ids"])}


def _iter_written_values(row_source: MappedRowSource, position: int) -> Iterator[pa.Array]:
    """Yield every value that a reader converts to the column's type, including deleted and replaced ones."""
    for segment in row_source.stored_segments:
        yield segment.read_unpatched_column(position)
        yield from (patch.values for patch in segment.read_patches(position))


def _read_metadata_cached(snapshot: Snapshot) -> tuple[DatasetMetadata, int]:
    """Call `read_metadata` with a model cache, so that repeated updates of one file prepare its forest only once."""
    digest = hashlib.sha256()
    for section in _list_distinct_sections(_get_model_record(snapshot)):
        digest.update(snapshot.read(section).data)
    cache_key = digest.digest()
    metadata, row_count = read_metadata(snapshot, unpack_forest)
    if (model := _model_cache.get(cache_key)) and metadata.model.kind == model.kind:
        return replace(metadata, model=model), row_count
    _model_cache.clear()
    _model_cache[cache_key] = metadata.model
    return metadata, row_count


def _get_model_record(snapshot: Snapshot) -> Record:
    return {key: snapshot.manifest[key] for key in _MODEL_KEYS if key in snapshot.manifest}


def _list_distinct_sections(record: Record) -> list[Section]:
    return sorted(set(find_sections(record)))


def _measure_sections(record: Record) -> int:
    """Return the total size in bytes of the sections in `record`, including alignment padding."""
    return sum(section.length + -section.length % GROWABLE.alignment for section in _list_distinct_sections(record))


def _copy_sections(record: Record, snapshot: Snapshot, writer: ContainerWriter) -> Record:
    """Copy the sections in `record` to `writer` in file order, and return a record that references the copies."""
    copies = {section: writer.add_section(snapshot.read(section)) for section in _list_distinct_sections(record)}
    new_record = copy.deepcopy(record)
    for parent, key, value in list(iter_leaves(new_record)):
        if isinstance(value, Section):
            parent[key] = copies[value]
    return new_record
