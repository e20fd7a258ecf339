"""The predictions that a file would give, from codes and labels in memory."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat.core.blend import Blend
from bpformat.forest.structure import Forest
from bpformat.query.blend import BLEND_METRIC, Blender
from bpformat.query.label_encoder import normalize_votes
from bpformat.query.local_backend import create_metric
from bpformat.search.index_builder import build_index
from bpformat.search.searcher import Hits, Searcher, SearchScope, merge_states, unpack_hit_keys
from bpformat.search.slot_votes import SlotVotes
from bpformat.search.voting import sum_votes
from bpformat.training.labels import EncodedLabels
from bpformat.typing import Codes, Metric, Weights

_SEGMENT_ROWS = 1 << 21


class NeighborVoter:
    """Indexed codes and their labels."""

    def __init__(self, forest: Forest, codes: Codes, labels: EncodedLabels, threads: int | None) -> None:
        self._forest, self._labels, self._threads = forest, labels, threads
        vote_columns = labels.values + labels.class_offsets[:-1] if labels.classes else labels.values
        self._scopes, self._segment_labels = [], []
        for row_range in split_range(len(codes), _SEGMENT_ROWS):
            index = build_index(codes[row_range], threads)
            self._scopes.append(SearchScope(index, index.slot_rows, row_range.start))
            self._segment_labels.append(vote_columns[row_range])

    def predict(
        self, codes: Codes, metric: Metric, k_values: Sequence[int], weightings: Sequence[Weights]
    ) -> np.ndarray:
        """Return predictions of shape (len(k_values) * len(weightings), n_queries, n_outputs), from one search."""
        searcher, output_count = self._create_searcher(metric), self._labels.output_count
        k_values = [min(k, searcher.row_count) for k in k_values]

        def sum_all_votes(hits: Hits) -> np.ndarray:
            options = product([_reduce_k(hits, k) for k in k_values], weightings)
            return np.stack(
                [sum_votes(k_hits, self._segment_labels, output_count, weights) for k_hits, weights in options]
            )

        batches = searcher.search(codes, sum_all_votes, max(k_values))
        return normalize_votes(np.concatenate(list(batches), axis=1), self._labels.class_weights)

    def create_blender(self, blend: Blend) -> Blender:
        return Blender(blend, self._forest, self._labels.classes, self._threads)

    def iter_blend_terms(self, blender: Blender, codes: Codes) -> Iterator[np.ndarray]:
        searcher = self._create_searcher(BLEND_METRIC)
        k = min(max(blender.blend.k_values), searcher.row_count)
        votes = searcher.search(
            codes, lambda hits: SlotVotes.from_hits(hits, self._segment_labels, self._labels.output_count), k
        )
        return blender.iter_terms(codes, votes)

    def predict_blend(self, blend: Blend, codes: Codes) -> np.ndarray:
        """Return predictions of shape (n_queries, n_outputs)."""
        blender = self.create_blender(blend)
        sums = [blender.combine_terms(terms, blend.coefficients) for terms in self.iter_blend_terms(blender, codes)]
        return normalize_votes(np.concatenate(sums), self._labels.class_weights)

    def _create_searcher(self, metric: Metric) -> Searcher:
        return Searcher(self._scopes, create_metric(metric, self._forest), self._threads)


def truncate_codes(codes: Codes, bit_count: int) -> Codes:
    """Return the codes that a forest's first trees give."""
    codes = codes[:, : (bit_count + 7) // 8].copy()
    codes[:, -1] &= 0xFF << (-bit_count % 8) & 0xFF
    return codes


def _reduce_k(hits: Hits, k: int) -> Hits:
    """Return the hits that a search with a smaller `k` would give."""
    if k == hits.k:
        return hits
    limits, _, counts = hits.state
    state = merge_states([hits.state._replace(counts=counts[:, : limits.max() + 1])], k)
    reduced_keys = []
    for keys in hits.keys:
        queries, distances, _ = unpack_hit_keys(keys)
        reduced_keys.append(keys[distances <= state.limits[queries]])
    return Hits(k, state, hits.scopes, reduced_keys)
