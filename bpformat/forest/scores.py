"""Additive scores at the leaves of trees, fitted by Newton steps on the log loss or the squared error."""

import itertools
from collections.abc import Sequence

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.jit import bare_kernel
from bpformat._utils.standardization import compute_mean_and_scale, standardize
from bpformat.forest.structure import Forest

MAX_OUTPUTS = 256

_MIN_HESSIAN = np.float32(1e-6)
_REFIT_PASSES = 3
_MAX_REFIT_OUTPUTS = 16  # With more, further passes would take most of the time of tuning.


class ScoreFitter:
    """The scores of the training rows, which each tree improves.

    There is one output for each class of each target or, if `class_counts` is empty, for each standardized target.
    """

    def __init__(self, labels: np.ndarray, class_counts: Sequence[int], weights: np.ndarray, l2_penalty: float) -> None:
        """`l2_penalty` is a number of rows."""
        self._weights, self._class_offsets = weights.astype(np.float32), lengths_to_offsets(class_counts)
        self._is_classification = bool(class_counts)
        if class_counts:
            self._expected = np.zeros((self._class_offsets[-1], len(labels)), np.float32)
            self._expected[(labels + self._class_offsets[:-1]).T, np.arange(len(labels))] = 1
            self.intercepts = np.log(((self._expected * self._weights).sum(axis=1, dtype=float) + 0.5) / weights.sum())
            self.scales = np.ones(len(self.intercepts))
            self._scores = np.repeat(self.intercepts[:, None].astype(np.float32), len(labels), axis=1)
        else:
            self.intercepts, self.scales = np.transpose([compute_mean_and_scale(column) for column in labels.T])
            self._expected = np.ascontiguousarray(standardize(labels, self.intercepts, self.scales).T, np.float32)
            self._scores = np.zeros_like(self._expected)
        # The second class's score determines both probabilities of a binary target.
        fixed_outputs = self._class_offsets[:-1][np.equal(class_counts, 2)]
        self.free_outputs = np.delete(np.arange(len(self._scores)), fixed_outputs)
        self.residuals, self.hessians = np.empty_like(self._scores), np.ones_like(self._scores)
        self._update_derivatives()
        self.l2_penalty = l2_penalty * float(np.average(self.hessians.mean(axis=0), weights=weights))

    def add_tree(self, parents: np.ndarray, leaves: np.ndarray, learning_rate: float) -> np.ndarray:
        """Take one step with a tree in preorder and the leaf of each row. Return the step, by output and node."""
        steps, node_sums = np.zeros((len(self._scores), len(parents)), np.float32), np.empty((len(parents), 2))
        for output in self.free_outputs:
            derivatives = self.residuals[output], self.hessians[output], self._weights
            penalty, scores = self.l2_penalty, self._scores[output]
            _step_scores(parents, leaves, *derivatives, penalty, learning_rate, node_sums, steps[output], scores)
        self._update_derivatives()
        return steps

    def fit_leaf_scores(self, forest: Forest, leaves: np.ndarray, learning_rate: float) -> np.ndarray:
        """Return the scores of a fitted forest by output and leaf. `leaves` has the node of each row in each tree.

        Several passes of smaller steps divide the signal among the trees more evenly than boosting did.
        """
        node_scores = np.zeros((len(self._scores), forest.node_count), np.float32)
        tree_leaves = np.ascontiguousarray((leaves - forest.tree_offsets[:-1].astype(np.int32)).T, np.uint32)
        has_few_outputs = len(self._scores) <= _MAX_REFIT_OUTPUTS
        pass_count, step_size = (_REFIT_PASSES, learning_rate / 2) if has_few_outputs else (1, learning_rate)
        for tree in list(range(forest.tree_count)) * pass_count:
            nodes = slice(*forest.tree_offsets[tree : tree + 2])
            parents = (forest.parent[nodes] - nodes.start).astype(np.int32)
            node_scores[:, nodes] += self.add_tree(parents, tree_leaves[tree], step_size)
        return node_scores[:, forest.is_leaf]

    def _update_derivatives(self) -> None:
        predicted = self._scores
        if self._is_classification:
            predicted = apply_softmax(self._scores, self._class_offsets)
            np.maximum(predicted * (1 - predicted), _MIN_HESSIAN, out=self.hessians)
        np.subtract(self._expected, predicted, out=self.residuals)


def apply_softmax(scores: np.ndarray, class_offsets: np.ndarray) -> np.ndarray:
    """Convert scores of shape (n_outputs, n_rows) to the probabilities of each target's classes."""
    probabilities = np.empty_like(scores)
    for outputs in itertools.starmap(slice, itertools.pairwise(class_offsets)):
        np.exp(scores[outputs] - scores[outputs].max(axis=0), out=probabilities[outputs])
        probabilities[outputs] /= probabilities[outputs].sum(axis=0)
    return probabilities


@bare_kernel
def _step_scores(
    parents: np.ndarray,
    leaves: np.ndarray,
    residuals: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray,
    l2_penalty: float,
    learning_rate: float,
    node_sums: np.ndarray,
    steps: np.ndarray,
    scores: np.ndarray,
) -> None:
    """The penalty draws each node's step towards its parent's, so that a deep tree with small leaves is safe."""
    for node in range(len(parents)):
        node_sums[node, 0] = node_sums[node, 1] = 0
    for row in range(len(leaves)):
        node_sums[leaves[row], 0] += weights[row] * residuals[row]
        node_sums[leaves[row], 1] += weights[row] * hessians[row]
    for node in range(len(parents) - 1, 0, -1):
        node_sums[parents[node], 0] += node_sums[node, 0]
        node_sums[parents[node], 1] += node_sums[node, 1]
    for node in range(len(parents)):
        prior = l2_penalty * steps[parents[node]] if node else 0.0
        steps[node] = (learning_rate * node_sums[node, 0] + prior) / (node_sums[node, 1] + l2_penalty)
    for row in range(len(leaves)):
        scores[row] += steps[leaves[row]]
