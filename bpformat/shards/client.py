"""The client side of shards on Dask workers: requests rows, and merges the search results of the shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, pairwise
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import RowReader, RowSource
from bpformat.core.segment import split_batches
from bpformat.query.backend import Query
from bpformat.query.label_encoder import LabelEncoder, find_class_indices, merge_classes
from bpformat.query.local_backend import LocalBackend
from bpformat.query.queries import Queries
from bpformat.query.row_mask import RowMask, cache_by_size
from bpformat.search import voting
from bpformat.search.index import SlotRows
from bpformat.search.neighbors import Neighbors, merge_neighbors
from bpformat.search.quantiles import compute_quantiles
from bpformat.search.scan.arguments import TopKState
from bpformat.search.searcher import UNLIMITED_K, Hits, SearchScope, merge_states, unpack_hit_keys
from bpformat.search.slot_votes import SlotVotes
from bpformat.shards import worker
from bpformat.shards.cluster import run_with_affinity, validate_client
from bpformat.shards.compatibility import LabelAliases
from bpformat.shards.shard import Shard, are_ids_ordered

if TYPE_CHECKING:
    from distributed import Client

_MAX_BATCH_CELLS = 1 << 22
_MAX_RESPONSE_BYTES = 1 << 26  # For all shards together.
_NEIGHBOR_BYTES = 80  # A neighbor and its histogram entry, with a margin of two.


class RemoteRowReader(RowReader):
    """Reads rows through Dask workers. Its partitions are the shards."""

    is_remote = True

    def __init__(
        self, metadata: DatasetMetadata, shards: Sequence[Shard], client: "Client", threads: int | None
    ) -> None:
        validate_client(client)
        super().__init__(metadata, sum(shard.row_count for shard in shards), threads)
        self.shards, self._client = shards, client
        client.run(worker.evict_stale_shards, on_error="ignore")
        self.label_aliases: LabelAliases = {}
        self._fields = tuple(replace(field, categories=()) for field in metadata.fields)  # Each task includes these.

    @property
    def ids_are_row_indices(self) -> bool:
        return super().ids_are_row_indices and are_ids_ordered(self.shards)

    @cached_property
    def partition_offsets(self) -> np.ndarray:
        return lengths_to_offsets([shard.row_count for shard in self.shards])

    def run_tasks[Result](self, tasks: Mapping[int, Callable[[LocalBackend], Result]]) -> dict[int, Result]:
        """Run each task on the shard with that index."""
        column_format = worker.ColumnFormat(self._fields, self.label_aliases)
        # A shard returns to the worker that has it open. Dask runs one task per thread, so a task uses one.
        functions = {
            index: partial(worker.run_task, self.shards[index], self.threads or 1, column_format, task)
            for index, task in tasks.items()
        }
        return dict(zip(tasks, run_with_affinity(self._client, functions), strict=True))

    def map_row_sources[Result](self, function: Callable[[RowSource], Result], indices: Iterable[int]) -> list[Result]:
        return list(self.run_tasks(dict.fromkeys(indices, partial(worker.read_source, function))).values())

    def iter_batches(self) -> Iterator[Batch]:
        for row_indices in split_batches(self.row_count, self.metadata):
            yield from self.iter_row_batches(row_indices)

    def _call_partitions(self, calls: Mapping[int, methodcaller]) -> list[Any]:
        return list(self.run_tasks({index: partial(worker.read_rows, call) for index, call in calls.items()}).values())


class RemoteBackend:
    """The `SearchBackend` that searches each shard on a worker."""

    def __init__(self, row_reader: RemoteRowReader) -> None:
        self.row_reader = row_reader
        self.split_mask = cache_by_size(partial(_split_mask, row_reader.partition_offsets), row_reader.row_count // 4)

    @property
    def label_encoder(self) -> LabelEncoder:
        return self._merged_classes[0]

    @property
    def vote_columns(self) -> dict[int, np.ndarray]:
        """For each shard, the global index of each of its vote columns, including the total weight."""
        return self._merged_classes[1]

    def plan(self, query: Query) -> "RemotePlan":
        return RemotePlan(query, self)

    @cached_property
    def _merged_classes(self) -> tuple[LabelEncoder, dict[int, np.ndarray]]:
        metadata = self.row_reader.metadata
        shard_indices = [index for index, shard in enumerate(self.row_reader.shards) if shard.row_count]
        if metadata.task != "classification":
            encoder = LabelEncoder(metadata, [], None)
            return encoder, dict.fromkeys(shard_indices, np.arange(encoder.output_count + 1))
        by_shard = self.row_reader.run_tasks(dict.fromkeys(shard_indices, worker.count_classes))
        classes = [
            merge_classes(value for shard_classes, _ in by_shard.values() for value in shard_classes[target])
            for target in range(len(metadata.targets))
        ]
        *class_offsets, class_count = lengths_to_offsets(list(map(len, classes)))
        vote_columns, class_counts = {}, np.zeros(class_count, np.int64)
        for index, (shard_classes, counts) in by_shard.items():
            by_target = map(
                np.add, map(find_class_indices, shard_classes, classes, strict=True), class_offsets, strict=True
            )
            vote_columns[index] = np.concatenate([*by_target, [class_count]])
            class_counts[vote_columns[index][:-1]] += counts
        return LabelEncoder(metadata, classes, class_counts), vote_columns


def _split_mask(offsets: np.ndarray, mask: RowMask) -> list[RowMask]:
    flags = mask.to_numpy()
    return [RowMask.from_numpy(flags[start:stop]) for start, stop in pairwise(offsets)]


class RemotePlan:
    """The `SearchPlan` of a `RemoteBackend`.

    Each shard reports its rows at every distance up to its own k-th, which is at least the global k-th.
    """

    def __init__(self, query: Query, backend: RemoteBackend) -> None:
        self.query, self._backend, self._reader = query, backend, backend.row_reader
        self._shard_queries: dict[int, Query] = {}
        masks = query.mask and backend.split_mask(query.mask)
        for index, shard in enumerate(self._reader.shards):
            if candidate_count := masks[index].selected_count if masks else shard.row_count:
                mask = masks[index] if masks and candidate_count < shard.row_count else None
                k = min(query.k, candidate_count)
                self._shard_queries[index] = query._replace(k=k, mask=mask, candidate_count=candidate_count)

    def find_nearest(self, queries: Queries, k: int) -> Neighbors:
        batches = self._search(queries, worker.reduce_to_nearest, k, rows_per_slot=k)
        return Neighbors.concatenate(self._merge_neighbors(by_shard, k) for _, by_shard in batches)

    def iter_within(self, queries: Queries, radius: float) -> Iterator[Neighbors]:
        for _, by_shard in self._search(queries, worker.reduce_to_ties, UNLIMITED_K, UNLIMITED_K, radius):
            yield self._merge_neighbors(by_shard, UNLIMITED_K)

    def find_voters(self, queries: Queries, all_ties: bool) -> Iterator[tuple[Neighbors, np.ndarray]]:
        reduce, max_count = (
            (worker.reduce_to_ties, UNLIMITED_K) if all_ties else (worker.reduce_to_nearest, self.query.k)
        )
        for hits, by_shard in self._search(queries, reduce, self.query.k, max_count):
            neighbors = self._merge_neighbors(by_shard, max_count)
            voters = neighbors.select(neighbors.distances <= hits.state.limits[neighbors.queries])
            yield voters, voting.compute_voter_weights(hits, voters, self.query.weights)

    def find_code_nearest(self, code: np.ndarray) -> None:
        return None

    def sum_row_votes(self, feature_matrix: np.ndarray) -> None:
        return None

    def sum_votes(self, queries: Queries, own_labels: np.ndarray | None = None) -> Iterator[np.ndarray]:
        # An approximate search could miss the query's own row.
        plan = self if own_labels is None else RemotePlan(self.query._replace(recall=1.0), self._backend)
        for hits, by_shard in plan._search(queries, worker.reduce_to_votes, self.query.k + (own_labels is not None)):
            sum_hits = partial(self._merge_votes, by_shard)
            if own_labels is None:
                yield sum_hits(hits)
            else:
                yield voting.sum_other_votes(hits, own_labels, self.query.weights, sum_hits)

    def iter_slot_votes(self, queries: Queries) -> Iterator[SlotVotes]:
        for hits, by_shard in self._search(queries, worker.reduce_to_slot_votes, self.query.k):
            parts = []
            for index, batches in by_shard.items():
                for votes in batches:
                    sums = np.zeros((len(votes.sums), self._backend.label_encoder.output_count + 1))
                    sums[:, self._backend.vote_columns[index]] = votes.sums
                    parts.append(votes._replace(query_count=len(hits.state.limits), sums=sums))
            yield SlotVotes.merge(parts)

    def compute_quantiles(self, queries: Queries, levels: np.ndarray) -> Iterator[np.ndarray]:
        for hits, by_shard in self._search(queries, worker.reduce_to_slot_labels, self.query.k):
            scopes, keys, labels = [], [], []
            for segment in (segment for batches in by_shard.values() for segment in chain(*batches)):
                query_indices, distances, _ = unpack_hit_keys(segment.keys)
                keys.append(segment.keys[distances <= hits.state.limits[query_indices]])
                slot_rows = SlotRows(segment.offsets, np.arange(len(segment.labels)))
                scopes.append(SearchScope(None, slot_rows, 0))  # type: ignore[arg-type]  # Voting reads no index.
                labels.append(segment.labels)
            yield compute_quantiles(hits._replace(scopes=scopes, keys=keys), labels, self.query.weights, levels)

    def _search[Result](
        self,
        queries: Queries,
        reduce: Callable[[LocalBackend, Hits], Result],
        k: int,
        rows_per_slot: int = 1,
        radius: float | None = None,
    ) -> Iterator[tuple[Hits, dict[int, list[Result]]]]:
        """Yield, for each batch of queries, the global top-k state and each shard's results of `reduce`.

        A batch is sized by the bytes per query of the previous responses, and is repeated if a shard's were too large.
        """
        max_bytes = _MAX_RESPONSE_BYTES // len(self._shard_queries)
        max_distance = 2 * self._reader.metadata.model.forest.code_bits
        queries, start, bytes_per_query = (
            Queries(queries.codes, queries.filter_values),
            0,
            _NEIGHBOR_BYTES * self.query.k,
        )
        while start < len(queries):
            batch_size = min(worker.MAX_TASK_QUERIES, _MAX_BATCH_CELLS // max_distance, max_bytes // bytes_per_query)
            batch = queries[start : start + max(1, batch_size)]
            request = worker.SearchRequest(batch, reduce, k, rows_per_slot, radius, max_bytes)
            responses = self._reader.run_tasks(
                {index: partial(worker.search_shard, query, request) for index, query in self._shard_queries.items()}
            )
            bytes_per_query = 1 + int(2 * max(response.bytes_per_query for response in responses.values()))
            by_shard = {index: response.batches for index, response in responses.items() if response.batches}
            if len(by_shard) < len(responses):
                continue
            histograms = [histogram for batches in by_shard.values() for histogram, _ in batches]
            query_indices, distances, counts = np.concatenate(histograms, axis=1)
            state = TopKState.create_empty(len(batch), distances.max(initial=0))
            np.add.at(state.counts, (query_indices, distances), counts)
            results = {index: [result for _, result in batches] for index, batches in by_shard.items()}
            yield Hits(k, merge_states([state], k), [], [], start), results
            start += len(batch)

    def _merge_votes(self, by_shard: dict[int, list[list[worker.SparseVotes]]], hits: Hits) -> np.ndarray:
        vote_sums = np.zeros((len(hits.state.limits), self._backend.label_encoder.output_count + 1))
        for index, batches in by_shard.items():
            for votes in chain(*batches):
                is_voter = votes.distances <= hits.state.limits[votes.queries]
                queries, distances, columns, sums = (array[is_voter] for array in votes)
                weights = voting.compute_row_weights(hits.state, hits.k, queries, distances, self.query.weights)
                np.add.at(vote_sums, (queries, self._backend.vote_columns[index][columns]), weights * sums)
        return vote_sums

    def _merge_neighbors(self, by_shard: dict[int, list[Neighbors]], k: int) -> Neighbors:
        offsets = self._reader.partition_offsets
        merged = {index: Neighbors.concatenate(batches) for index, batches in by_shard.items()}
        return merge_neighbors([local._replace(rows=local.rows + offsets[index]) for index, local in merged.items()], k)
