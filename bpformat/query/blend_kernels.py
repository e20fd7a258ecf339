"""The arithmetic of the blend, as specified in `spec/blend.md`."""

import math
from typing import NamedTuple

import numpy as np

from bpformat._utils.jit import bare_kernel, inline

INTERCEPT_TERM = 1

_FIRST_VOTE_TERM = 2
_VOTE_OFFSET = 1 / 128
_MAX_ROUNDING_ERROR = 1e-15


class BlendOutputs(NamedTuple):
    """The vote columns of a dataset, as the kernels need them."""

    class_offsets: np.ndarray
    """The first output of each target, and the end. Only one element in regression."""
    has_scores: np.ndarray
    intercepts: np.ndarray
    node_scores: np.ndarray
    """float32[node, output]."""
    k_values: np.ndarray


@bare_kernel
def add_node_scores(leaves: np.ndarray, node_scores: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(leaves)):
        for output in range(node_scores.shape[1]):
            total = 0.0
            for tree in range(leaves.shape[1]):
                total += node_scores[np.uint32(leaves[row, tree]), output]
            sums[row, output] = total


@bare_kernel
def fill_terms(
    outputs: BlendOutputs,
    queries: np.ndarray,
    distances: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
    label_sums: np.ndarray,
    scores: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fill the zeroed `terms`. `scores` has the queries' leaf scores, then the slots', which become their residuals."""
    (_, query_count, output_count), k_count = terms.shape, len(outputs.k_values)
    is_classification, residuals = len(outputs.class_offsets) > 1, scores[query_count:]
    for slot in range(len(residuals)):
        for output in range(output_count if is_classification else 0):
            residuals[slot, output] += outputs.intercepts[output]
        for target in range(len(outputs.class_offsets) - 1):
            _apply_softmax(outputs, target, residuals, slot, 1.0)
        for output in range(output_count):
            residuals[slot, output] = label_sums[slot, output] - counts[slot, 0] * residuals[slot, output]
    first_hit = 0
    for query in range(query_count):
        for output in range(output_count):
            terms[0, query, output] = scores[query, output]
            terms[INTERCEPT_TERM, query, output] = outputs.intercepts[output] * is_classification
        for k_index in range(k_count):
            votes, mean_residuals = terms[_FIRST_VOTE_TERM + k_index], terms[_FIRST_VOTE_TERM + k_count + k_index]
            start, remaining_votes, total_weight = first_hit, 1.0 * outputs.k_values[k_index], 0.0
            while remaining_votes > 0 and start < len(queries) and queries[start] == query:
                stop, tie_count = start, 0.0  # The rows at one distance divide the votes that remain.
                while stop < len(queries) and queries[stop] == query and distances[stop] == distances[start]:
                    stop, tie_count = stop + 1, tie_count + counts[slots[stop], 0]
                weight = min(remaining_votes, tie_count) / (1 + distances[start])
                for hit in range(start, stop):
                    for output in range(output_count):
                        votes[query, output] += weight / tie_count * label_sums[slots[hit], output]
                        mean_residuals[query, output] += weight / tie_count * residuals[slots[hit], output]
                start, remaining_votes, total_weight = stop, remaining_votes - tie_count, total_weight + weight
            for output in range(output_count):
                mean_label = votes[query, output] / total_weight
                votes[query, output] = math.log(_VOTE_OFFSET + mean_label) if is_classification else mean_label
                mean_residuals[query, output] /= total_weight
        while first_hit < len(queries) and queries[first_hit] == query:
            first_hit += 1


@bare_kernel
def convert_logits(outputs: BlendOutputs, terms: np.ndarray, logits: np.ndarray) -> None:
    """Convert to probabilities. A class without scores keeps its fraction of the votes; the others divide the rest."""
    for query in range(len(logits)):
        for target in range(len(outputs.class_offsets) - 1):
            classes, remainder = range(outputs.class_offsets[target], outputs.class_offsets[target + 1]), 1.0
            for output in classes:
                if not outputs.has_scores[output]:
                    remainder -= _average_votes(outputs, terms, query, output)
            _apply_softmax(outputs, target, logits, query, max(remainder, 0.0))
            for output in classes:
                if not outputs.has_scores[output]:
                    logits[query, output] = _average_votes(outputs, terms, query, output)


@inline
def _average_votes(outputs: BlendOutputs, terms: np.ndarray, query: int, output: int) -> float:
    total = 0.0
    for term in range(_FIRST_VOTE_TERM, _FIRST_VOTE_TERM + len(outputs.k_values)):
        total += math.exp(terms[term, query, output]) - _VOTE_OFFSET
    return min(total / len(outputs.k_values), 1.0) * (total > _MAX_ROUNDING_ERROR)


@inline
def _apply_softmax(outputs: BlendOutputs, target: int, logits: np.ndarray, row: int, total: float) -> None:
    """Replace one target's logits by probabilities that sum to `total`, with 0 for a class without scores."""
    classes = range(outputs.class_offsets[target], outputs.class_offsets[target + 1])
    maximum, denominator = -math.inf, 0.0
    for output in classes:
        maximum = max(maximum, logits[row, output]) if outputs.has_scores[output] else maximum
    for output in classes:
        logits[row, output] = math.exp(logits[row, output] - maximum) if outputs.has_scores[output] else 0.0
        denominator += logits[row, output]
    for output in classes:
        logits[row, output] = logits[row, output] / max(denominator, 1.0) * total
