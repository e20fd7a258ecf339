"""``predictor="blend"``: a linear combination of the forest's leaf scores with the votes and residuals of neighbors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets, split_range
from bpformat.core.blend import Blend
from bpformat.core.sizes import compute_batch_rows
from bpformat.forest.paths import codes_to_leaves
from bpformat.forest.structure import Forest
from bpformat.query.backend import Query, SearchPlan
from bpformat.query.blend_kernels import BlendOutputs, add_node_scores, convert_logits, fill_terms
from bpformat.query.label_encoder import Classes, get_class_key
from bpformat.query.queries import Queries
from bpformat.search.slot_votes import SlotVotes
from bpformat.typing import Codes, Metric

BLEND_METRIC: Metric = "leaf"

_BYTES_PER_NEIGHBOR_OUTPUT = 48


class Blender:
    """Applies a blend to the vote columns of a dataset, whose `classes` may have changed since the blend was fitted."""

    def __init__(self, blend: Blend, forest: Forest, classes: Sequence[Classes], threads: int | None) -> None:
        self.blend, self._forest, self._threads = blend, forest, threads
        indices = _match_classes(blend, classes) if classes else np.arange(len(blend.intercepts))
        self.output_count, has_scores = len(indices), indices >= 0
        intercepts, node_scores = np.zeros(len(indices)), np.zeros((forest.node_count, len(indices)), np.float32)
        intercepts[has_scores] = blend.intercepts[indices[has_scores]]
        node_scores[np.ix_(forest.is_leaf, has_scores)] = blend.leaf_scores[indices[has_scores]].T
        class_offsets = lengths_to_offsets(list(map(len, classes)))
        self._outputs = BlendOutputs(class_offsets, has_scores, intercepts, node_scores, np.array(blend.k_values))

    def iter_terms(self, codes: Codes, vote_batches: Iterable[SlotVotes]) -> Iterator[np.ndarray]:
        """Yield [term, query, output] for each batch of the hits of `codes`, in the order of `Blend.coefficients`."""
        for votes in vote_batches:
            batch_codes, codes = codes[: votes.query_count], codes[votes.query_count :]
            leaves = codes_to_leaves(self._forest, np.concatenate([batch_codes, votes.codes]), self._threads)
            counts, scores = votes.sums[:, -1:].copy(), np.zeros((len(leaves), self.output_count))
            label_sums = np.ascontiguousarray(self.blend.standardize(votes.sums[:, :-1], counts))
            terms = np.zeros((len(self.blend.coefficients), votes.query_count, self.output_count))
            add_node_scores(leaves, self._outputs.node_scores, scores)
            fill_terms(self._outputs, votes.queries, votes.distances, votes.slots, counts, label_sums, scores, terms)
            yield terms

    def combine_terms(self, terms: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return predictions in the form of vote sums: probabilities or values, then a total weight of 1."""
        sums = np.ones((terms.shape[1], self.output_count + 1))
        np.einsum("t,tqo->qo", coefficients, terms, out=sums[:, :-1])
        if self.blend.classes:
            convert_logits(self._outputs, np.ascontiguousarray(terms), sums)
        else:
            sums[:, :-1] = self._outputs.intercepts + self.blend.scales * sums[:, :-1]
        return sums


class BlendPlan(NamedTuple):
    """The `PredictionPlan` of a blend."""

    search_plan: SearchPlan
    blender: Blender

    @property
    def query(self) -> Query:
        return self.search_plan.query

    def sum_row_votes(self, feature_matrix: np.ndarray) -> None:
        return None

    def sum_votes(self, queries: Queries, own_labels: np.ndarray | None = None) -> Iterator[np.ndarray]:
        assert own_labels is None, "the leaf scores were fitted to each stored row's own label"
        batch_size = compute_batch_rows(_BYTES_PER_NEIGHBOR_OUTPUT * self.query.k * self.blender.output_count)
        for query_range in split_range(len(queries), batch_size):
            batch = queries[query_range]
            for terms in self.blender.iter_terms(batch.codes, self.search_plan.iter_slot_votes(batch)):
                yield self.blender.combine_terms(terms, self.blender.blend.coefficients)


def _match_classes(blend: Blend, classes: Sequence[Classes]) -> np.ndarray:
    """Return the blend's output for each class, or -1."""
    outputs = []
    for offset, scored_classes, target_classes in zip(blend.class_offsets, blend.classes, classes, strict=False):
        output_by_class = {get_class_key(value): offset + index for index, value in enumerate(scored_classes)}
        outputs += [output_by_class.get(get_class_key(value), -1) for value in target_classes]
    return np.array(outputs, np.int64)
