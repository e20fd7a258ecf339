"""The tasks that a Dask worker runs for one shard. Row indices and vote columns are local to the shard."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat._utils.storage import RemotePath
from bpformat.core.row_source import RowSource
from bpformat.errors import InputError
from bpformat.query.backend import Query
from bpformat.query.label_encoder import Classes
from bpformat.query.local_backend import LocalBackend
from bpformat.query.queries import Queries
from bpformat.search import voting
from bpformat.search.neighbors import Neighbors, list_nearest, list_with_ties
from bpformat.search.scan.arguments import DISTANCE_SHIFT, FIELD_MASK, QUERY_SHIFT, TopKState
from bpformat.search.searcher import Hits
from bpformat.search.slot_votes import SlotVotes
from bpformat.shards.compatibility import LabelAliases
from bpformat.shards.row_source import ShardedRowSource
from bpformat.shards.shard import Shard
from bpformat.shards.staging import reopen_shard_file
from bpformat.tables.field import Field
from bpformat.typing import StrPath

MAX_TASK_QUERIES = 1 << 12
"""A hit key has capacity for 2**15 queries."""

_MAX_OPEN_SHARDS = 1024
_MAX_VOTE_SUMS = 1 << 22

type _FileStamp = tuple[int, int, int] | None


class ColumnFormat(NamedTuple):
    """The types and label forms of the whole dataset, to which a worker converts a shard's columns."""

    fields: tuple[Field, ...]
    label_aliases: LabelAliases


class _OpenShard(NamedTuple):
    stamp: _FileStamp
    source: RowSource
    column_format: ColumnFormat
    backend: LocalBackend


_open_shards: dict[tuple[Shard, int], _OpenShard] = {}
"""An LRU cache, keyed by shard and thread count."""
_open_shards_lock = threading.Lock()


def run_task[Result](
    shard: Shard, threads: int, column_format: ColumnFormat, task: Callable[[LocalBackend], Result]
) -> Result:
    """Run `task` on a shard, which stays open for later tasks."""
    key, stamp = (shard, threads), _read_file_stamp(shard.path)
    entry = _open_shards.get(key)
    if entry is None or (entry.stamp, entry.column_format) != (stamp, column_format):
        source = entry.source if entry and entry.stamp == stamp else _open_shard(shard, threads)
        metadata = replace(source.metadata.replace_fields(column_format.fields), next_id=shard.id_stop)
        rows = ShardedRowSource(metadata, [shard], [source], threads, column_format.label_aliases.copy)
        entry = _OpenShard(stamp, source, column_format, LocalBackend(rows))
    with _open_shards_lock:
        _open_shards.pop(key, None)
        _open_shards[key] = entry
        if len(_open_shards) > _MAX_OPEN_SHARDS:
            del _open_shards[next(iter(_open_shards))]
    return task(entry.backend)


def evict_stale_shards() -> None:
    """Close the files that were replaced, which would otherwise keep their disk space."""
    with _open_shards_lock:
        for key in [key for key, entry in _open_shards.items() if entry.stamp != _read_file_stamp(key[0].path)]:
            del _open_shards[key]


def _read_file_stamp(path: StrPath) -> _FileStamp:
    if isinstance(path, RemotePath):  # Every download checks the version.
        return None
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_shard(shard: Shard, threads: int) -> RowSource:
    try:
        file = reopen_shard_file(shard, threads)
    except FileNotFoundError:
        raise InputError(
            f"A worker cannot find {shard.path}; call refresh() if it was replaced, "
            "or mount its directory at the same path on every worker.",
            path=shard.path,
        ) from None
    if file.commit_id != shard.commit_id:
        raise InputError(
            f"{shard.path} has changed since it was opened; call refresh() to use its new state.", path=shard.path
        )
    return file.open_row_source()


def read_rows[Result](function: Callable[[RowSource], Result], backend: LocalBackend) -> Result:
    return function(backend.row_reader)


def read_source[Result](function: Callable[[RowSource], Result], backend: LocalBackend) -> Result:
    """Apply `function` to the shard's own rows, before their conversion to those of the dataset."""
    assert isinstance(backend.row_reader, ShardedRowSource)
    return function(backend.row_reader.sources[0])


def count_classes(backend: LocalBackend) -> tuple[list[Classes], np.ndarray]:
    """Return the classes of each target, and the row count of each vote column."""
    encoder = backend.label_encoder
    counts = [np.bincount(labels[labels >= 0], minlength=encoder.output_count) for labels in backend.segment_labels]
    return list(encoder.classes), np.sum(counts, axis=0)


class SearchRequest[Result](NamedTuple):
    """The arguments of `LocalPlan.search`. A response to several queries must fit in `max_bytes`."""

    queries: Queries
    reduce: Callable[[LocalBackend, Hits], Result]
    k: int
    rows_per_slot: int
    radius: float | None
    max_bytes: int


class SearchResponse[Result](NamedTuple):
    batches: list[tuple[np.ndarray, Result]] | None
    """A distance histogram and the result of `reduce` for each batch, or None if they exceed `max_bytes`."""
    bytes_per_query: float


def search_shard[Result](query: Query, request: SearchRequest[Result], backend: LocalBackend) -> SearchResponse[Result]:
    """Search a shard. A histogram extends to each query's k-th neighbor: query indices, distances and row counts."""

    def reduce_batch(hits: Hits) -> tuple[int, tuple[np.ndarray, Result]]:
        limits, _, counts = hits.state
        queries, distances = np.nonzero(counts)
        histogram = np.stack([hits.query_offset + queries, distances, counts[queries, distances]])
        query_stop = hits.query_offset + len(limits)
        return query_stop, (histogram[:, distances <= limits[queries]], request.reduce(backend, hits))

    plan, batches, byte_count = backend.plan(query), [], 0
    for query_stop, batch in plan.search(
        request.queries, reduce_batch, request.k, request.rows_per_slot, request.radius
    ):
        batches.append(batch)
        byte_count += _measure_arrays(batch)
        if byte_count > request.max_bytes and len(request.queries) > 1:
            return SearchResponse(None, byte_count / query_stop)
    return SearchResponse(batches, byte_count / len(request.queries))


def _measure_arrays(value: object) -> int:
    return sum(map(_measure_arrays, value)) if isinstance(value, list | tuple) else np.asarray(value).nbytes


def reduce_to_nearest(_: LocalBackend, hits: Hits) -> Neighbors:
    return list_nearest(hits)


def reduce_to_ties(_: LocalBackend, hits: Hits) -> Neighbors:
    return list_with_ties(hits)


def reduce_to_slot_votes(backend: LocalBackend, hits: Hits) -> SlotVotes:
    votes = backend.sum_slot_votes(hits)
    return votes._replace(queries=hits.query_offset + votes.queries)


class SparseVotes(NamedTuple):
    """The nonzero unweighted vote sums, by query, distance and vote column."""

    queries: np.ndarray
    distances: np.ndarray
    columns: np.ndarray
    sums: np.ndarray


def reduce_to_votes(backend: LocalBackend, hits: Hits) -> list[SparseVotes]:
    """Sum the votes at each distance. Their weights are known only when all shards have responded."""
    output_count, batches = backend.label_encoder.output_count, []
    pairs = np.unique(np.concatenate(hits.keys) >> DISTANCE_SHIFT)
    pair_indices = [np.searchsorted(pairs, keys >> DISTANCE_SHIFT) for keys in hits.keys]
    for pair_range in split_range(len(pairs), max(1, min(MAX_TASK_QUERIES, _MAX_VOTE_SUMS // output_count))):
        # Each (query, distance) pair is summed as a separate query in which every row has weight 1.
        ones = np.ones(pair_range.stop - pair_range.start, np.int64)
        pair_keys = []
        for keys, indices in zip(hits.keys, pair_indices, strict=True):
            key_range = slice(*np.searchsorted(indices, [pair_range.start, pair_range.stop]))
            pair_keys.append((indices[key_range] - pair_range.start) << QUERY_SHIFT | keys[key_range] & FIELD_MASK)
        pair_hits = Hits(1, TopKState(ones - 1, ones, ones[:, None]), hits.scopes, pair_keys)
        sums = voting.sum_votes(pair_hits, backend.segment_labels, output_count, "uniform")
        indices, columns = np.nonzero(sums)
        pair = pairs[pair_range][indices]
        queries = hits.query_offset + (pair >> (QUERY_SHIFT - DISTANCE_SHIFT))
        batches.append(SparseVotes(queries, pair & FIELD_MASK, columns, sums[indices, columns]))
    return batches


class HitLabels(NamedTuple):
    """The labels of the slots that were hit in one segment. Each slot is sent once, and is renumbered."""

    keys: np.ndarray
    offsets: np.ndarray
    labels: np.ndarray


def reduce_to_slot_labels(backend: LocalBackend, hits: Hits) -> list[HitLabels]:
    results = []
    for (_, slot_rows, _), keys, labels in zip(hits.scopes, hits.keys, backend.segment_labels, strict=True):
        slots, new_slots = np.unique(keys & FIELD_MASK, return_inverse=True)
        hit_rows = slot_rows.take_ranges(*slot_rows.offsets[np.stack([slots, slots + 1])].astype(np.int64))
        new_keys = (keys & ~FIELD_MASK | new_slots) + (hits.query_offset << QUERY_SHIFT)
        results.append(HitLabels(new_keys, hit_rows.offsets, labels[hit_rows.rows]))
    return results
