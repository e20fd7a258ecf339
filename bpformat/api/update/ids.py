"""Lookup and deletion of the rows that an update addresses by id."""

from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.core.metadata import ID_COLUMN
from bpformat.core.row_source import RowSource
from bpformat.errors import InputError, check_integrity
from bpformat.layouts.mapped.file import MappedRowSource
from bpformat.layouts.mapped.update import MappedUpdate
from bpformat.query.results import convert_ids
from bpformat.shards.shard import Shard
from bpformat.shards.update import DirectoryUpdate
from bpformat.tables.arrays import ArrowArray, from_numpy, get_values
from bpformat.tables.field import Field
from bpformat.tables.ids import format_ids
from bpformat.typing import IdsLike, StrPath


class ShardMatch(NamedTuple):
    mask: pa.BooleanArray
    """Which of the requested ids the shard has."""
    ids: pa.Array
    """Those ids, as the shard stores them."""


def match_shards(path: StrPath, directory: DirectoryUpdate, ids: ArrowArray, action: str) -> dict[Shard, ShardMatch]:
    """Find the shards that have the distinct `ids`, which must exist. If `path` is a shard, they are ids within it."""
    source_by_shard = dict(zip(directory.dataset.shards, directory.dataset.sources, strict=True))
    is_directory, matches = Path(path).is_dir(), {}
    for shard in source_by_shard if is_directory else [directory.find_shard(path)]:
        source = source_by_shard[shard]
        local_ids = from_numpy(get_values(ids) - shard.id_offset) if is_directory and shard.id_offset else ids
        mask = match_ids(source, local_ids)
        matches[shard] = ShardMatch(mask, narrow_ids(source.metadata.id_field, local_ids.filter(mask)))
    require_found(path, ids, reduce(pc.or_, (match.mask for match in matches.values())), action)
    return {shard: match for shard, match in matches.items() if len(match.ids)}


def delete_ids(path: StrPath, unique_ids: pa.Array, update: MappedUpdate) -> None:
    row_source = update.row_source
    rows_by_segment = row_source.locate_ids(unique_ids)
    found_ids = _take_ids(row_source, rows_by_segment)
    require_found(path, unique_ids, pc.is_in(unique_ids, found_ids), "deleted")
    check_integrity(len(found_ids) == len(unique_ids), "an id is duplicated")
    update.delete_rows(rows_by_segment)
    update.commit()


def convert_unique_ids(id_field: Field, ids: IdsLike) -> pa.Array:
    unique_ids = convert_ids(id_field, ids).unique()
    if unique_ids.null_count:
        raise InputError("ids contains a missing value; remove it.")
    return unique_ids


def require_found(path: StrPath, ids: pa.Array, is_found: pa.BooleanArray, action: str) -> None:
    if len(unknown_ids := ids.filter(pc.invert(is_found))):
        raise InputError(f"{path} has no id {format_ids(unknown_ids)}, so nothing was {action}.", path=path)


def require_new_ids(path: StrPath, row_source: RowSource, ids: pa.Array) -> None:
    if len(existing_ids := find_existing_ids(row_source, ids)):
        raise InputError(
            f"{path} already has the id {format_ids(existing_ids)}; to replace the stored rows, pass replace=True.",
            path=path,
        )


def match_ids(row_source: RowSource, ids: pa.Array) -> pa.BooleanArray:
    """Return whether a live row has each of the distinct `ids`."""
    return pc.is_in(ids, find_existing_ids(row_source, ids).cast(ids.type))


def find_existing_ids(row_source: RowSource, ids: pa.Array) -> pa.Array:
    """Return those of the distinct `ids` that a live row has, in the stored type."""
    metadata = row_source.metadata
    ids = narrow_ids(metadata.id_field, ids)
    if isinstance(row_source, MappedRowSource):
        return _take_ids(row_source, row_source.locate_ids(ids))
    if not metadata.id:  # `find_rows` may decode the entire file.
        ids = ids.filter(from_numpy((get_values(ids) >= 0) & (get_values(ids) < metadata.next_id)))
    return ids.filter(from_numpy(row_source.find_rows(ids) >= 0)) if len(ids) else ids


def narrow_ids(id_field: Field, ids: pa.Array) -> pa.Array:
    """Return those of `ids`, which may have a promoted type, that `id_field` can represent."""
    if ids.type == id_field.arrow_type:
        return ids
    limits, values = np.iinfo(id_field.type), get_values(ids)
    return id_field.cast_column(values[(values >= limits.min) & (values <= limits.max)])


def _take_ids(row_source: MappedRowSource, rows_by_segment: list[np.ndarray]) -> pa.Array:
    chunks = [
        segment.take_stored_values(ID_COLUMN, row_indices)
        for segment, row_indices in zip(row_source.stored_segments, rows_by_segment, strict=True)
        if len(row_indices)
    ]
    return row_source.metadata.id_field.concatenate(chunks)
