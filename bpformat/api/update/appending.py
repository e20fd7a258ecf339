"""Validation, encoding and commit of the rows that `append` adds to a mapped file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bpformat.api.update.ids import delete_ids, find_existing_ids, narrow_ids, require_new_ids
from bpformat.api.update.validation import format_names, has_missing_labels, resolve_missing_labels
from bpformat.core.batch import Batch, rebatch
from bpformat.core.classes import ClassMatcher, create_class_matchers, describe_new_classes
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.sizes import MAX_SEGMENT_COLUMN_BYTES
from bpformat.core.type_promotion import make_promotable_fields, promote_field
from bpformat.errors import InputError, emit_notice
from bpformat.layouts.mapped.update import MappedUpdate
from bpformat.query.checks.drift import DriftMonitor
from bpformat.shards.remote_append import RemoteAppend
from bpformat.shards.update import DirectoryUpdate, require_exact_promotion
from bpformat.tables.arrays import ArrowArray
from bpformat.tables.ids import require_unique_ids
from bpformat.tables.inference.conformance import iter_conformed_chunks
from bpformat.tables.inference.lossless import find_lossless_positions
from bpformat.tables.inference.targets import infer_task, split_target
from bpformat.tables.table import Table
from bpformat.training.pipeline import encode_chunks
from bpformat.typing import (
    MissingLabels,
    StrPath,
    TargetLike,
    ValueArray,
)


def _encode_segments(
    update: MappedUpdate,
    table: Table,
    target: TargetLike | None,
    missing_labels: MissingLabels | None,
    first_id: int,
    matchers: Sequence[ClassMatcher],
    drift_monitor: DriftMonitor,
    threads: int | None,
) -> Iterator[Batch]:
    """Yield the table's rows one segment at a time, and promote the update's field types as needed."""
    metadata = update.metadata
    model, fields = metadata.model, make_promotable_fields(metadata)
    chunks = iter_conformed_chunks(
        table,
        model.schema,
        model.used_features,
        id=fields[ID_COLUMN] if metadata.id else None,
        targets=[fields[position] for position in metadata.label_columns],
        kept=[fields[position] for position in metadata.kept_columns],
        target=target,
        keeps_missing_labels=resolve_missing_labels(metadata, missing_labels),
    )
    allows_fractions = [field.allows_fractions for field in fields]
    pending, pending_row_count, pending_bytes = list[Batch](), 0, 0
    for batch in encode_chunks(model, drift_monitor.observe_chunks(chunks), first_id, table.row_count, threads):
        update.metadata = update.metadata.add_incomplete_features(batch.incomplete_features)
        if matchers:
            batch = replace(batch, labels=list(map(ClassMatcher.match_labels, matchers, batch.labels, strict=True)))
        infer_task(metadata.task, metadata.targets, batch.labels)  # Rejects an infinite regression label.
        update.set_fields(map(promote_field, update.metadata.fields, batch.columns, allows_fractions, strict=True))
        pending.append(update.cast_batch(batch))
        pending_row_count, pending_bytes = pending_row_count + len(batch), pending_bytes + pending[-1].column_bytes
        if pending_row_count > metadata.max_segment_rows or pending_bytes > MAX_SEGMENT_COLUMN_BYTES:
            *full_segments, remainder = rebatch(map(update.cast_batch, pending), metadata.max_segment_rows)
            pending, pending_row_count, pending_bytes = [remainder], len(remainder), remainder.column_bytes
            while full_segments:
                yield full_segments.pop(0)  # Keeps no reference, so a written segment is freed.
    yield from rebatch(map(update.cast_batch, pending), metadata.max_segment_rows)


def _require_no_extra_columns(metadata: DatasetMetadata, table: Table, target: TargetLike | None) -> None:
    """Raise `InputError` if the dataset stores its complete source table, and would not store a column of `table`."""
    stored_names = {field.name for field in metadata.fields[0 if metadata.id else 1 :]}
    omitted = [column for column in metadata.columns if column.name not in stored_names]
    if not metadata.lossless or any(column.reason != "named in drop=" for column in omitted):
        return
    known_names = [*stored_names, *split_target(target, table)[0], *(column.name for column in omitted)]
    known_names += [name for name in table.index_columns if str(name).startswith("__index_level_")]  # Unnamed.
    if positions := find_lossless_positions(table, True, list(filter(table.has_column, known_names))):
        raise InputError(
            f"The file is lossless and has no column {format_names([table.names[index] for index in positions])}, "
            "so those values would be lost; remove them from the table, or compress again with all columns.",
            path=table.path,
        )


def append_table(
    table: Table,
    target: TargetLike | None,
    missing_labels: MissingLabels | None,
    replace: bool,
    threads: int | None,
    path: StrPath,
    update: MappedUpdate,
    directory: DirectoryUpdate | RemoteAppend | None,
    id_offset: int,
) -> ValueArray:
    """Append to the file of `update`, which may be the shard of `directory` at `id_offset`. Return the ids in it."""
    previous = update.row_source
    dataset = directory.dataset if directory else previous
    if replace and not dataset.metadata.id:
        raise InputError(
            f"{path} has automatic ids, so replace=True cannot match rows; set labels or kept columns with "
            "update_rows, or compress with id= naming a key column.",
            path=path,
        )
    _require_no_extra_columns(dataset.metadata, table, target)
    update.set_fields(dataset.metadata.fields)
    first_id, id_chunks = dataset.metadata.next_id - id_offset, []
    matchers, drift_monitor = create_class_matchers(dataset, previous.stored_segments), DriftMonitor(dataset)
    allows_missing_labels = update.metadata.missing_labels
    for batch in _encode_segments(update, table, target, missing_labels, first_id, matchers, drift_monitor, threads):
        allows_missing_labels |= has_missing_labels(batch.labels)
        if replace:
            update.delete_rows(previous.locate_ids(narrow_ids(previous.metadata.id_field, batch.ids)))
        update.append_batch(batch)
        id_chunks.append(batch.ids)
    id_field = update.metadata.id_field
    ids = id_field.concatenate(list(map(id_field.cast_column, id_chunks)))
    if len(ids):
        if directory:
            require_exact_promotion(directory.dataset, update.metadata)
        if previous.metadata.id:
            require_unique_ids(id_field.name, ids)
            if not replace:
                for source in directory.dataset.sources if directory else [previous]:
                    require_new_ids(path, source, ids)
            elif isinstance(directory, DirectoryUpdate):
                _stage_deletions(directory, update, ids)
        source_sizes = [update.source_bytes, table.source_bytes]
        update.commit(
            missing_labels=allows_missing_labels,
            next_id=0 if previous.metadata.id else first_id + len(ids),
            source_bytes=None if None in source_sizes else sum(filter(None, source_sizes)),
        )
        for message in describe_new_classes(matchers):
            emit_notice(message)
        drift_monitor.report_drift()
    return id_field.to_numpy(ids).copy()


def _stage_deletions(directory: DirectoryUpdate, update: MappedUpdate, ids: ArrowArray) -> None:
    """Delete the rows with `ids` from the other shards, in the commit that makes `update` visible."""
    for shard, source in zip(directory.dataset.shards, directory.dataset.sources, strict=True):
        if not Path(update.path).samefile(shard.path) and len(existing_ids := find_existing_ids(source, ids)):
            directory.stage_change(shard, partial(delete_ids, shard.path, existing_ids))
            update.is_staged = True
