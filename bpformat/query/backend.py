"""The interface between the query engine and the search, which runs in this process or on a cluster."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from bpformat._utils.validation import validate_choice, validate_integer
from bpformat.core.row_source import RowReader
from bpformat.query.filter_columns import FilterColumn
from bpformat.query.label_encoder import LabelEncoder
from bpformat.query.queries import Queries
from bpformat.query.row_mask import RowMask
from bpformat.search.neighbors import Neighbors
from bpformat.search.slot_votes import SlotVotes
from bpformat.typing import METRICS, WEIGHTS, Codes, Metric, Weights


class VoteOptions(NamedTuple):
    """The options of a vote that a file stores defaults for."""

    k: int
    metric: Metric
    weights: Weights

    def override(self, k: int | None, metric: Metric | None, weights: Weights | None) -> "VoteOptions":
        """Replace the options that are not None, and validate the result."""
        return VoteOptions(
            validate_integer("k", self.k if k is None else k, 1),
            validate_choice("metric", metric or self.metric, METRICS),
            validate_choice("weights", weights or self.weights, WEIGHTS),
        )


class Query(NamedTuple):
    """Validated query options."""

    k: int
    """At most `candidate_count`."""
    metric: Metric
    weights: Weights
    mask: RowMask | None
    """The rows that may be returned, or None for all."""
    candidate_count: int
    recall: float
    filter_columns: tuple[FilterColumn, ...]
    """They restrict each query further, possibly to fewer than `k` rows."""


class PredictionPlan(Protocol):
    """A query that is prepared for one backend. Its methods need at least one candidate row."""

    @property
    def query(self) -> Query: ...

    def sum_votes(self, queries: Queries, own_labels: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yield, in batches, the result of `search.voting.sum_votes`.

        With `own_labels`, each query is a candidate row with those encoded labels, and does not vote for itself.
        """

    def sum_row_votes(self, feature_matrix: np.ndarray) -> np.ndarray | None:
        """Return the vote sums of a single row, or None if the plan has no faster way than `sum_votes`."""


class SearchPlan(PredictionPlan, Protocol):
    """A plan whose predictions are votes, so that it can also list the voters."""

    def find_nearest(self, queries: Queries, k: int) -> Neighbors:
        """Find the `k` nearest rows to each query."""

    def find_code_nearest(self, code: Codes) -> tuple[np.ndarray, np.ndarray] | None:
        """Return one code's distances and rows, of shape (1, k), or None if the plan has only `find_nearest`."""

    def iter_within(self, queries: Queries, radius: float) -> Iterator[Neighbors]:
        """Yield, in batches, every row within `radius` of each query."""

    def find_voters(self, queries: Queries, all_ties: bool) -> Iterator[tuple[Neighbors, np.ndarray]]:
        """Yield, in batches, the nearest rows and their fractions of the vote before class weights."""

    def iter_slot_votes(self, queries: Queries) -> Iterator[SlotVotes]:
        """Yield, in batches, the codes and label sums of at least the k nearest rows and their ties."""

    def compute_quantiles(self, queries: Queries, levels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, in batches, arrays of shape (n_queries, n_targets, n_levels)."""


class SearchBackend(Protocol):
    """Searches the rows of one dataset."""

    @property
    def row_reader(self) -> RowReader: ...

    @property
    def label_encoder(self) -> LabelEncoder: ...

    def plan(self, query: Query) -> SearchPlan: ...
