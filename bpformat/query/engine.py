"""The query engine: batches queries, and converts search results to predictions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np

from bpformat._utils.arrays import make_read_only, split_range
from bpformat.core.metadata import ID_COLUMN
from bpformat.core.sizes import compute_batch_rows
from bpformat.errors import InputError, emit_notice
from bpformat.query import results
from bpformat.query.backend import PredictionPlan, Query, SearchBackend, SearchPlan
from bpformat.query.planner import QueryPlanner
from bpformat.query.queries import (
    Queries,
    QueriesLike,
    encode_queries,
    report_empty_rows,
    take_stored_queries,
    to_queries,
)
from bpformat.search.neighbors import Neighbors
from bpformat.tables.row_converter import RowConverter
from bpformat.typing import (
    Codes,
    TableLike,
    ValueArray,
)

_MAX_SINGLE_ROWS = 8  # Up to this count, the fixed cost of a batch exceeds that of searching each row alone.
_NEIGHBOR_BYTES = 16
_VOTE_SUM_BYTES = 8
_NO_VOTER_NOTICE = "Some query rows have no stored row that may vote, so their predictions are missing."


class QueryEngine(QueryPlanner):
    """Answers queries on one immutable state of a dataset. Rows are indexed in insertion order."""

    def __reduce__(self) -> tuple[type[Self], tuple[SearchBackend]]:
        return type(self), (self.backend,)

    @cached_property
    def labels(self) -> ValueArray | None:
        pairs = zip(self.metadata.targets, self.metadata.label_columns, strict=True)
        columns = [field.to_numpy(self.row_reader.read_column(position)) for field, position in pairs]
        return make_read_only(results.stack_targets(columns).copy()) if columns else None

    @property
    def classes(self) -> ValueArray | list[ValueArray] | None:
        if self.metadata.task != "classification":
            return None
        return results.unwrap_single([classes.copy() for classes in self.backend.label_encoder.class_arrays])

    def take_ids(self, row_indices: np.ndarray) -> ValueArray:
        if self.row_reader.ids_are_row_indices:
            return row_indices
        field = self.metadata.id_field
        # Loading every id is too slow for a few rows if they become Python objects or cross the network.
        if (field.type == "text" or self.row_reader.is_remote) and len(row_indices) < self.row_reader.row_count:
            return field.to_numpy(self.row_reader.take_values(ID_COLUMN, row_indices))
        return self.ids[row_indices]

    def encode(self, table: TableLike) -> Iterator[Codes]:
        """Yield the codes of a table in one or more chunks, so that an empty table gives a well-shaped result."""
        return (queries.codes for queries, _ in encode_queries(self.metadata.model, table, (), self.row_reader.threads))

    def iter_queries(self, plan: PredictionPlan, table: TableLike | None) -> Iterator[Queries]:
        """Yield a table, or the stored rows for None, in one or more batches with the values that `plan` filters by."""
        if (matrix := self._convert_small_table(plan, table)) is not None:
            return iter([self._encode_small_matrix(matrix)])
        return self._iter_query_chunks(plan, table)

    def iter_stored_queries(self, plan: PredictionPlan) -> Iterator[Queries]:
        """Yield the stored rows in one or more batches. In `sum_votes`, none of them votes for itself."""
        batch_size = compute_batch_rows(self.metadata.model.forest.code_bytes + _NEIGHBOR_BYTES * (plan.query.k + 1))
        for row_range in split_range(self.row_reader.row_count, batch_size) or [slice(0, 0)]:
            row_indices = np.arange(row_range.start, row_range.stop)
            yield take_stored_queries(self.row_reader, plan.query.filter_columns, row_indices)

    def find_nearest(self, plan: SearchPlan, queries: QueriesLike) -> Neighbors:
        """Find the nearest rows to each query. A query that is a stored row does not find itself."""
        queries, k = to_queries(queries), plan.query.k
        if not k:
            return Neighbors.create_empty(len(queries))
        if queries.row_indices is None:
            return plan.find_nearest(queries, k)
        neighbors = plan.find_nearest(queries, min(k + 1, plan.query.candidate_count))
        others = neighbors.select(neighbors.rows != queries.row_indices[neighbors.queries])
        return others.select(others.ranks < k)

    def iter_within(self, plan: SearchPlan, queries: QueriesLike, radius: float) -> Iterator[Neighbors]:
        """Yield the rows within `radius` of each query, in one or more batches of queries."""
        if not (isinstance(radius, Real) and radius >= 0):
            raise InputError(f"radius must be a number >= 0, got {radius!r}.")
        if not plan.query.k or not len(queries):
            return iter([Neighbors.create_empty(len(queries))])
        return plan.iter_within(to_queries(queries), radius)

    def find_kneighbors(self, plan: SearchPlan, batches: Iterable[QueriesLike]) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and ids of the nearest rows: of shape (n_queries, k), or ragged with filter columns."""
        neighbors = Neighbors.concatenate([self.find_nearest(plan, queries) for queries in batches])
        if plan.query.filter_columns:
            return self.split_neighbors(neighbors)
        shape = len(neighbors.lengths), plan.query.k
        return neighbors.distances.reshape(shape), np.asarray(self.take_ids(neighbors.rows)).reshape(shape)

    def search_codes(self, plan: SearchPlan, codes: Codes) -> tuple[np.ndarray, np.ndarray]:
        """Apply `find_kneighbors` to codes, for a plan without filter columns."""
        if (nearest := _apply_to_rows(plan.find_code_nearest, codes)) is None:
            return self.find_kneighbors(plan, [codes])
        distances, rows = nearest[0] if len(nearest) == 1 else map(np.concatenate, zip(*nearest, strict=True))
        if self.row_reader.ids_are_row_indices:
            return distances, rows
        return distances, np.asarray(self.take_ids(rows.ravel())).reshape(rows.shape)

    def find_table_neighbors(self, plan: SearchPlan, table: TableLike) -> tuple[np.ndarray, np.ndarray]:
        if (matrix := self._convert_small_table(plan, table)) is None:
            return self.find_kneighbors(plan, self._iter_query_chunks(plan, table))
        return self.search_codes(plan, self._encode_small_matrix(matrix).codes)

    def split_neighbors(self, neighbors: Neighbors) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and ids as object arrays, with one array for each query."""
        distances = results.split_ragged(neighbors.distances, neighbors.lengths)
        return distances, results.split_ragged(self.take_ids(neighbors.rows), neighbors.lengths)

    def iter_voters(self, plan: SearchPlan, queries: Queries, all_ties: bool) -> Iterator[tuple[Neighbors, np.ndarray]]:
        """Yield the nearest rows and their fractions of the vote, in one or more batches of queries."""
        if not plan.query.k or not len(queries):
            yield Neighbors.create_empty(len(queries)), np.zeros(0)
            return
        for voters, weights in plan.find_voters(queries, all_ties):
            if self.metadata.class_weight and (class_weights := self.backend.label_encoder.class_weights) is not None:
                batch, queries = queries[: len(voters.lengths)], queries[len(voters.lengths) :]
                voter_weights = class_weights[self._encode_labels(voters.rows)[:, 0]]
                totals = np.concatenate(
                    [np.c_[sums[:, :-1] @ class_weights, sums[:, -1]] for sums in self._iter_vote_sums(plan, [batch])]
                )[voters.queries]
                weights = np.minimum(weights * (voter_weights / (totals[:, 0] / totals[:, 1])), 1)
            yield voters, weights

    def split_vote_batches(self, query_count: int) -> list[slice]:
        """Split queries into one or more batches whose vote sums fit in bounded memory."""
        return split_range(query_count, self._vote_batch_size) or [slice(0, 0)]

    def sum_votes(self, plan: PredictionPlan, queries: QueriesLike) -> np.ndarray:
        """Return the vote sums, which the label encoder decodes, for one of `split_vote_batches`."""
        queries, width = to_queries(queries), self.backend.label_encoder.output_count + 1
        _require_candidates(plan)
        if queries.row_indices is None:
            sums = _concatenate_sums(plan.sum_votes(queries), width)
        else:
            is_candidate = _find_own_candidates(plan.query, queries, queries.row_indices)
            own_labels = self._encode_labels(queries.row_indices[is_candidate])
            sums = np.empty((len(queries), width))
            sums[is_candidate] = _concatenate_sums(plan.sum_votes(queries[is_candidate], own_labels), width)
            sums[~is_candidate] = _concatenate_sums(plan.sum_votes(queries[~is_candidate]), width)
        if np.count_nonzero(sums[:, -1]) < len(sums):
            emit_notice(_NO_VOTER_NOTICE)
        return sums

    def compute_quantiles(self, plan: SearchPlan, queries: Queries, levels: np.ndarray) -> np.ndarray:
        """Return quantiles of the voters' labels, of shape (n_queries, n_targets, n_levels)."""
        label_encoder = self.backend.label_encoder
        if label_encoder.classes:
            raise InputError("Quantiles need a regression task, got classification; ask for probabilities.")
        if levels.dtype.kind not in "iuf" or not ((levels >= 0) & (levels <= 1)).all():
            raise InputError(f"quantiles must be numbers from 0 to 1, got {levels.tolist()}.")
        _require_candidates(plan)
        no_quantiles = np.zeros((0, label_encoder.output_count, len(levels)))
        quantiles = np.concatenate([no_quantiles, *plan.compute_quantiles(queries, levels)])
        if np.isnan(quantiles).any():
            emit_notice(_NO_VOTER_NOTICE)
        return quantiles

    def predict(self, plan: PredictionPlan, table: TableLike | None) -> ValueArray:
        """Predict a table, or for None each stored row from the others."""
        decode = self.backend.label_encoder.decode_predictions
        return results.stack_targets(results.concatenate_targets(list(map(decode, self._sum_table_votes(plan, table)))))

    def predict_targets(self, plan: PredictionPlan, batches: Iterable[Queries]) -> list[ValueArray]:
        """Return the predictions of each target."""
        decode = self.backend.label_encoder.decode_predictions
        return results.concatenate_targets([decode(sums) for sums in self._iter_vote_sums(plan, batches)])

    def predict_proba(self, plan: PredictionPlan, table: TableLike | None) -> np.ndarray | list[np.ndarray]:
        decode = self.backend.label_encoder.decode_probabilities
        return results.unwrap_single(results.concatenate_targets(list(map(decode, self._sum_table_votes(plan, table)))))

    def predict_quantiles(
        self, plan: SearchPlan, table: TableLike, quantiles: float | Sequence[float]
    ) -> np.ndarray | list[np.ndarray]:
        levels = np.asarray(quantiles)
        batches = self.iter_queries(plan, require_table(table))
        values = np.concatenate([self.compute_quantiles(plan, queries, levels.ravel()) for queries in batches])
        return results.unwrap_single([target.reshape(len(target), *levels.shape) for target in values.swapaxes(0, 1)])

    @cached_property
    def _vote_batch_size(self) -> int:
        return compute_batch_rows(_VOTE_SUM_BYTES * (1 + self.backend.label_encoder.output_count))

    @cached_property
    def _row_converter(self) -> RowConverter:
        return self.metadata.model.schema.get_row_converter(self.metadata.model.used_features)

    def _convert_small_table(self, plan: PredictionPlan, table: TableLike | None) -> np.ndarray | None:
        """Return the feature matrix of a few rows in memory, or None for a table that must be read in chunks."""
        if table is None or plan.query.filter_columns or (matrix := self._row_converter.convert(table)) is None:
            return None
        report_empty_rows(matrix, self.metadata.model.used_features)
        return matrix

    def _encode_small_matrix(self, feature_matrix: np.ndarray) -> Queries:
        return Queries(self.metadata.model.encode_matrix(feature_matrix, 1), (), feature_matrix)

    def _iter_query_chunks(self, plan: PredictionPlan, table: TableLike | None) -> Iterator[Queries]:
        if table is None:
            return self.iter_stored_queries(plan)
        chunks = encode_queries(self.metadata.model, table, plan.query.filter_columns, self.row_reader.threads)
        return (queries for queries, _ in chunks)

    def _sum_table_votes(self, plan: PredictionPlan, table: TableLike | None) -> Iterable[np.ndarray]:
        if (matrix := self._convert_small_table(plan, table)) is None:
            return self._iter_vote_sums(plan, self._iter_query_chunks(plan, table))
        if (sums := _apply_to_rows(plan.sum_row_votes, matrix)) is not None:
            return sums if len(sums) == 1 else [np.concatenate(sums)]
        return self._iter_vote_sums(plan, [self._encode_small_matrix(matrix)])

    def _iter_vote_sums(self, plan: PredictionPlan, batches: Iterable[QueriesLike]) -> Iterator[np.ndarray]:
        for queries in batches:
            if len(queries) <= self._vote_batch_size:
                yield self.sum_votes(plan, queries)
            else:
                yield from (self.sum_votes(plan, queries[batch]) for batch in self.split_vote_batches(len(queries)))

    def _encode_labels(self, row_indices: np.ndarray) -> np.ndarray:
        columns = [self.row_reader.take_values(position, row_indices) for position in self.metadata.label_columns]
        return self.backend.label_encoder.encode_labels(columns)


def require_table(table: TableLike | None) -> TableLike:
    """Reject None in a method that has no result for the stored rows."""
    if table is None:
        raise InputError("rows must be a DataFrame, a 2-D array, a dict or a file path, got None.")
    return table


def _apply_to_rows[Result](function: Callable[[np.ndarray], Result | None], matrix: np.ndarray) -> list[Result] | None:
    """Apply a single-row method of a plan to each row, or return None if they must be searched as a batch."""
    if not 0 < len(matrix) <= _MAX_SINGLE_ROWS:
        return None
    row_results = []
    for row in (matrix,) if len(matrix) == 1 else matrix[:, None]:
        if (result := function(row)) is None:
            return None
        row_results.append(result)
    return row_results


def _concatenate_sums(batches: Iterable[np.ndarray], width: int) -> np.ndarray:
    sums = list(batches)
    return sums[0] if len(sums) == 1 else np.concatenate([np.zeros((0, width)), *sums])


def _find_own_candidates(query: Query, queries: Queries, row_indices: np.ndarray) -> np.ndarray:
    """Return the mask of the stored rows that pass their own filters."""
    is_candidate = np.ones(len(queries), bool) if query.mask is None else query.mask.take(row_indices)
    for column, values in zip(query.filter_columns, queries.filter_values, strict=True):
        is_candidate &= ~(values["is_missing"] | column.is_before)
    return is_candidate


def _require_candidates(plan: PredictionPlan) -> None:
    if not plan.query.k:
        raise InputError("No stored row can vote: the file is empty, or where= matches no row.")
