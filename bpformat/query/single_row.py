"""The prepared form of a plan for queries of one row."""

from collections.abc import Callable

import numpy as np

from bpformat.core.model import Model
from bpformat.query.backend import Query
from bpformat.query.label_encoder import LabelEncoder
from bpformat.search.scan.arguments import ProbeBudget
from bpformat.search.searcher import Searcher
from bpformat.search.single_query import SingleSearch, SingleVote
from bpformat.typing import Codes


class SingleRowPlan:
    """Keeps buffers for each thread that has used it at the same time.

    Its methods return None if the row must be searched as a batch instead.
    """

    def __init__(self, model: Model, searcher: Searcher, query: Query, budget: ProbeBudget | None) -> None:
        self._model, self._searcher, self._options = model, searcher, (query.k, budget, query.weights)
        self._vote_pool: list[tuple[SingleVote, Callable[[np.ndarray], None]]] = []
        self._search_pool: list[SingleSearch] = []

    def sum_votes(
        self, feature_matrix: np.ndarray, label_encoder: LabelEncoder, segment_labels: list[np.ndarray]
    ) -> np.ndarray | None:
        try:
            vote, encode_row = entry = self._vote_pool.pop()
        except IndexError:
            if not self._searcher.accepts_single_query:
                return None
            vote = SingleVote(self._searcher, *self._options, segment_labels, label_encoder.output_count)
            vote, encode_row = entry = vote, self._model.create_row_encoder(vote.code)
        encode_row(feature_matrix)
        sums = vote.sum_votes()
        self._vote_pool.append(entry)
        return sums

    def find_nearest(
        self, code: Codes, voter_weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the distances and row indices of the nearest rows, of shape (1, k), and fill `voter_weights`."""
        try:
            search = self._search_pool.pop()
        except IndexError:
            if not self._searcher.accepts_single_query:
                return None
            search = SingleSearch(self._searcher, *self._options)
        search.code[:] = code
        result = search.find_nearest()
        if voter_weights is not None:
            voter_weights[:] = search.voter_weights
        self._search_pool.append(search)
        return result
