"""The checks that shards share one model and have no id in common, and the matching of their classes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from bpformat.core.classes import list_classes, normalize_label
from bpformat.core.erasure import CategoryIndices, erase_categories
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.errors import InputError
from bpformat.shards.shard import SHARED_FOREST_HINT, Shard, are_ids_ordered
from bpformat.tables.arrays import from_numpy, get_values, is_text
from bpformat.tables.field import RecordValue
from bpformat.tables.ids import find_duplicate_ids

type MapShards = Callable[[Callable[[RowSource], Any], Iterable[int]], list[Any]]
"""Applies a function to the row sources of the shards with the given indices, locally or on workers."""

type LabelAliases = dict[int, dict[RecordValue, RecordValue]]
"""For the position of each target, the labels that an earlier shard stores in another form, and that form."""


class _ShardSummary(NamedTuple):
    fingerprint: str
    id_range: tuple[Any, Any] | None
    """The minimum and maximum id, or None for automatic ids or no rows."""


def map_local_shards[Result](
    sources: Sequence[RowSource], function: Callable[[RowSource], Result], indices: Iterable[int]
) -> list[Result]:
    return [function(sources[index]) for index in indices]


def find_label_aliases(metadata: DatasetMetadata, shard_count: int, map_shards: MapShards) -> LabelAliases:
    aliases: LabelAliases = {}
    for position in metadata.label_columns:
        if shard_count > 1 and metadata.fields[position].type == "text":
            first_forms: dict[RecordValue, RecordValue] = {}
            aliases[position] = {
                value: first_form
                for classes in map_shards(partial(_list_shard_classes, position), range(shard_count))
                for value in classes
                if (first_form := first_forms.setdefault(normalize_label(value), value)) != value
            }
    return aliases


def require_compatible(
    metadata: DatasetMetadata, shards: Sequence[Shard], map_shards: MapShards, erased: CategoryIndices
) -> None:
    """Raise `InputError` if the models differ or an id is in two shards. Only overlapping id ranges are compared."""
    summaries: list[_ShardSummary] = map_shards(partial(_summarize_shard, erased), range(len(shards)))
    for shard, summary in zip(shards, summaries, strict=True):
        if summary.fingerprint != summaries[0].fingerprint:
            raise InputError(
                f"{shard.path} has a different schema or forest than {shards[0].path}; {SHARED_FOREST_HINT}.",
                path=shard.path,
            )
    if not are_ids_ordered(shards):
        id_ranges = [(shard.id_offset, shard.id_stop - 1) if shard.row_count else None for shard in shards]
    else:
        id_ranges = [summary.id_range for summary in summaries]
    for group in _group_overlapping(id_ranges):
        id_columns = list(map(metadata.id_field.cast_column, map_shards(_read_ids, group)))
        if metadata.id is None:
            id_columns = [
                from_numpy(get_values(ids) + shards[index].id_offset)
                for index, ids in zip(group, id_columns, strict=True)
            ]
        if len(duplicates := find_duplicate_ids(pa.concat_arrays(id_columns))):
            pairs = zip(group, id_columns, strict=True)
            paths = [str(shards[index].path) for index, ids in pairs if ids.index(duplicates[0]).as_py() >= 0]
            raise InputError(
                f"The id {duplicates[0].as_py()!r} is in {' and in '.join(paths[:2])}; "
                f"ids must be unique across shards."
            )


def _list_shard_classes(position: int, row_source: RowSource) -> list[RecordValue]:
    return list_classes(row_source.iter_column_chunks(position))


def _read_ids(row_source: RowSource) -> pa.Array:
    return row_source.read_column(ID_COLUMN)


def _summarize_shard(erased: CategoryIndices, row_source: RowSource) -> _ShardSummary:
    fingerprint = erase_categories(row_source.metadata.model, erased).fingerprint
    if row_source.metadata.id is None or not row_source.row_count:
        return _ShardSummary(fingerprint, None)
    ids = _read_ids(row_source)
    if not is_text(ids.type):
        return _ShardSummary(fingerprint, (get_values(ids).min().item(), get_values(ids).max().item()))
    import pyarrow.compute as pc

    extremes = pc.min_max(ids).as_py()
    return _ShardSummary(fingerprint, (extremes["min"], extremes["max"]))


def _group_overlapping(id_ranges: Sequence[tuple[Any, Any] | None]) -> list[list[int]]:
    """Return the groups of two or more shard indices whose id ranges overlap."""
    groups: list[list[int]] = []
    group_max: Any = None
    for (min_id, max_id), index in sorted((id_range, index) for index, id_range in enumerate(id_ranges) if id_range):
        if not groups or min_id > group_max:
            groups.append([])
            group_max = max_id
        groups[-1].append(index)
        group_max = max(group_max, max_id)
    return [sorted(group) for group in groups if len(group) > 1]
