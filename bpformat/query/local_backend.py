"""The search backend that runs in this process."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from bpformat.core.row_source import RowSource
from bpformat.forest.paths import codes_to_leaves
from bpformat.forest.structure import Forest
from bpformat.query.backend import Query
from bpformat.query.filter_columns import FilterColumn, RowKeys
from bpformat.query.label_encoder import LabelEncoder, encode_stored_labels
from bpformat.query.queries import Queries
from bpformat.query.row_mask import RowMask, cache_by_size
from bpformat.query.single_row import SingleRowPlan
from bpformat.search import voting
from bpformat.search.key_ranges import partition_index
from bpformat.search.metrics import DistanceMetric
from bpformat.search.neighbors import Neighbors, list_nearest, list_with_ties
from bpformat.search.quantiles import compute_quantiles
from bpformat.search.recall import calibrate_probe_budget
from bpformat.search.scan.arguments import ProbeBudget
from bpformat.search.searcher import UNLIMITED_K, Hits, Searcher, SearchScope
from bpformat.search.single_query import MAX_K
from bpformat.search.slot_votes import SlotVotes
from bpformat.typing import Codes, Metric

_ROW_KEY_BYTES = 48
_MASKED_ROW_BYTES = 16
_SEARCHER_BYTES = 1 << 18  # An allowance for the buffers of its single-row plans.

type _KeyedScopes = tuple[list[SearchScope], RowKeys | None]


def create_metric(name: Metric, forest: Forest) -> DistanceMetric:
    return DistanceMetric(
        name, forest.tree_count, forest.depth, lambda codes: forest.level.take(codes_to_leaves(forest, codes, 1))
    )


class LocalBackend:
    """Searches the segments of a row source. It is pickled without its caches."""

    def __init__(self, row_source: RowSource) -> None:
        self.row_reader = row_source
        self._probe_budgets: dict[tuple[Metric, int, float], ProbeBudget | None] = {}
        row_count, forest = row_source.row_count, row_source.metadata.model.forest
        load_scopes = cache_by_size(
            partial(_build_scopes, row_source), row_count * (forest.code_bytes + _ROW_KEY_BYTES)
        )
        load_metric = cache(partial(create_metric, forest=forest))
        create_searcher = partial(_create_searcher, load_scopes, load_metric, row_source.threads)
        self._load_searcher = cache_by_size(create_searcher, row_count * _MASKED_ROW_BYTES + _SEARCHER_BYTES)

    def __reduce__(self) -> tuple[type[Self], tuple[RowSource]]:
        return type(self), (self.row_reader,)

    @property
    def label_encoder(self) -> LabelEncoder:
        return self.encoded_labels[0]

    @property
    def segment_labels(self) -> list[np.ndarray]:
        return self.encoded_labels[1]

    def plan(self, query: Query) -> "LocalPlan":
        searcher, row_keys, single_row_plans = self._load_searcher(query.filter_columns, query.mask, query.metric)
        budget, single_row_plan = self._load_probe_budget(searcher, query), None
        if row_keys is None and 0 < query.k <= MAX_K:
            plan = SingleRowPlan(self.row_reader.metadata.model, searcher, query, budget)
            single_row_plan = single_row_plans.setdefault((query.k, query.weights, budget), plan)
        return LocalPlan(query, self, searcher, row_keys, budget, single_row_plan)

    def sum_slot_votes(self, hits: Hits) -> SlotVotes:
        return SlotVotes.from_hits(hits, self.segment_labels, self.label_encoder.output_count)

    def _load_probe_budget(self, searcher: Searcher, query: Query) -> ProbeBudget | None:
        if query.recall == 1:
            return None
        if (key := (query.metric, query.k, query.recall)) not in self._probe_budgets:
            self._probe_budgets[key] = calibrate_probe_budget(searcher, query.k, query.recall)
        return self._probe_budgets[key]

    @cached_property
    def encoded_labels(self) -> tuple[LabelEncoder, list[np.ndarray]]:
        return encode_stored_labels(self.row_reader)


def _build_scopes(row_source: RowSource, columns: tuple[FilterColumn, ...]) -> _KeyedScopes:
    scopes, row_keys = [], RowKeys(row_source, columns) if columns else None
    for segment, offset in zip(row_source.segments, row_source.partition_offsets.tolist(), strict=False):
        index, slot_rows = segment.index, segment.live_slot_rows
        if row_keys is not None:
            partitions, keys = row_keys.partitions[offset:], row_keys.keys[offset:]
            index, slot_rows = partition_index(index, slot_rows, partitions, keys, row_source.threads)
        scopes.append(SearchScope(index, slot_rows, offset))
    return scopes, row_keys


def _create_searcher(
    load_scopes: Callable[..., _KeyedScopes],
    load_metric: Callable[[Metric], DistanceMetric],
    threads: int | None,
    columns: tuple[FilterColumn, ...],
    mask: RowMask | None,
    metric: Metric,
) -> tuple[Searcher, RowKeys | None, dict[Hashable, SingleRowPlan]]:
    scopes, row_keys = load_scopes(columns)
    if mask is not None:
        flags = mask.to_numpy()
        scopes = [scope._replace(slot_rows=scope.slot_rows.filter_rows(flags[scope.row_offset :])) for scope in scopes]
    return Searcher(scopes, load_metric(metric), threads), row_keys, {}


class LocalPlan(NamedTuple):
    """The `SearchPlan` of a `LocalBackend`."""

    query: Query
    backend: LocalBackend
    searcher: Searcher
    row_keys: RowKeys | None
    probe_budget: ProbeBudget | None
    """None for an exact search."""
    single_row_plan: SingleRowPlan | None

    def search[Result](
        self,
        queries: Queries,
        reduce: Callable[[Hits], Result],
        k: int,
        rows_per_slot: int = 1,
        radius: float | None = None,
    ) -> Iterator[Result]:
        key_ranges = None if self.row_keys is None else self.row_keys.find_ranges(queries.filter_values)
        limit, budget = (None, self.probe_budget) if radius is None else (int(min(radius, UNLIMITED_K)), None)
        return self.searcher.search(queries.codes, reduce, k, limit, budget, rows_per_slot, key_ranges)

    def find_nearest(self, queries: Queries, k: int) -> Neighbors:
        return Neighbors.concatenate(self.search(queries, list_nearest, k, rows_per_slot=k))

    def iter_within(self, queries: Queries, radius: float) -> Iterator[Neighbors]:
        return self.search(queries, list_with_ties, UNLIMITED_K, UNLIMITED_K, radius)

    def find_voters(self, queries: Queries, all_ties: bool) -> Iterator[tuple[Neighbors, np.ndarray]]:
        if self.single_row_plan is not None and len(queries) == 1 and not all_ties:
            weights = np.empty(self.query.k)
            if (nearest := self.single_row_plan.find_nearest(queries.codes, weights)) is not None:
                return iter([(Neighbors(np.array([self.query.k]), nearest[0][0], nearest[1][0]), weights)])

        def list_voters(hits: Hits) -> tuple[Neighbors, np.ndarray]:
            voters = list_with_ties(hits) if all_ties else list_nearest(hits)
            return voters, voting.compute_voter_weights(hits, voters, self.query.weights)

        return self.search(queries, list_voters, self.query.k, UNLIMITED_K if all_ties else self.query.k)

    def sum_votes(self, queries: Queries, own_labels: np.ndarray | None = None) -> Iterator[np.ndarray]:
        labels, output_count = self.backend.segment_labels, self.backend.label_encoder.output_count
        sum_hits = partial(voting.sum_votes, labels=labels, width=output_count, weights=self.query.weights)
        if own_labels is None:
            return self.search(queries, sum_hits, self.query.k)
        return self._replace(probe_budget=None).search(  # An approximate search could miss the query's own row.
            queries,
            lambda hits: voting.sum_other_votes(hits, own_labels, self.query.weights, sum_hits),
            self.query.k + 1,
        )

    def sum_row_votes(self, feature_matrix: np.ndarray) -> np.ndarray | None:
        plan = self.single_row_plan
        return None if plan is None else plan.sum_votes(feature_matrix, *self.backend.encoded_labels)

    def find_code_nearest(self, code: Codes) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self.single_row_plan is None else self.single_row_plan.find_nearest(code)

    def iter_slot_votes(self, queries: Queries) -> Iterator[SlotVotes]:
        return self.search(queries, self.backend.sum_slot_votes, self.query.k)

    def compute_quantiles(self, queries: Queries, levels: np.ndarray) -> Iterator[np.ndarray]:
        labels, weights = self.backend.segment_labels, self.query.weights
        return self.search(queries, lambda hits: compute_quantiles(hits, labels, weights, levels), self.query.k)
