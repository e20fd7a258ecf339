"""Training of deep forests, in which each layer is fitted on the output of the previous one.

A deep forest is a sequence of layers. The last one always has leaf values.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bpformat.forest.layers import Layer, apply_layers
from bpformat.forest.leaf_values import LeafValues
from bpformat.forest.structure import Forest
from bpformat.forest.training import draw_bag_counts, train_forest

_HOLDOUT_DIVISOR = 5  # One fifth of the rows is held out.
_MAX_AUTO_LAYERS = 8
_MIN_LEAF_CANDIDATES = (1, 4)  # The first suits clean labels, and the second noisy ones.
_MAX_PILOT_TREES = 100  # The size of the forests that select `min_leaf`.
_CRITICAL_Z_SCORE = 1.645  # A one-sided test at the 5% level.


class LayerCandidates(NamedTuple):
    """The candidate tree counts and depths of one layer."""

    trees: list[int]
    depths: list[int]


class FittedLayer(NamedTuple):
    """A layer and its score."""

    layer: Layer
    accuracy: float
    """The out-of-bag accuracy, or NaN if no row is out of bag for any tree."""


@dataclass(frozen=True)
class TrainingContext:
    """The labels, row weights and options that all layers are trained with."""

    labels: np.ndarray
    """The class index of each row."""
    class_count: int
    weights: np.ndarray
    seed: int
    threads: int | None

    def select_rows(self, row_selector: np.ndarray) -> Self:
        """Restrict the context to the rows that an index array or a boolean mask selects."""
        return replace(self, labels=self.labels[row_selector], weights=self.weights[row_selector])

    def reseed_for_layer(self, layer_index: int) -> Self:
        """Give a layer its own bootstrap samples. Layer 0 gets those of a single forest with the same seed."""
        return replace(self, seed=(self.seed + layer_index * 0x9E3779B97F4A7C15) % (1 << 64))

    def fit_forest(
        self, feature_matrix: np.ndarray, tree_count: int, depth: int, *, one_hot: bool = False, min_leaf: int = 1
    ) -> Forest:
        return train_forest(
            feature_matrix,
            self.labels,
            task="classification",
            trees=tree_count,
            depth=depth,
            seed=self.seed,
            weights=self.weights,
            threads=self.threads,
            one_hot=one_hot,
            min_leaf=min_leaf,
        )

    def fit_leaf_values(self, forest: Forest, feature_matrix: np.ndarray) -> tuple[Layer, np.ndarray]:
        """Return a forest from `fit_forest` as a layer with leaf values, and the out-of-bag class probabilities.

        The probabilities of a row that is in the bootstrap sample of every tree are NaN.
        """
        layer = Layer(forest)
        leaves, leaf_offsets = layer.find_leaves(feature_matrix, self.threads), layer.leaf_offsets

        def extract_bag(tree: int) -> tuple[int, np.ndarray, np.ndarray]:
            bag_counts = draw_bag_counts(len(leaves), seed=self.seed, tree=tree)
            leaf_indices = leaves[:, tree] - leaf_offsets[tree]
            leaves[bag_counts > 0, tree] = -1  # Excludes the in-bag rows from the average below.
            return leaf_offsets[tree + 1] - leaf_offsets[tree], leaf_indices, self.weights * bag_counts

        values = LeafValues.from_assignments(map(extract_bag, range(forest.tree_count)), self.labels, self.class_count)
        return Layer(forest, values), values.average_probabilities(leaves, self.threads)

    def score_forest(self, forest: Forest, feature_matrix: np.ndarray) -> float:
        """Return the out-of-bag accuracy, or 0 if it is undefined."""
        _, probabilities = self.fit_leaf_values(forest, feature_matrix)
        return float(np.nan_to_num(self.compute_accuracy(probabilities)))

    def compute_weighted_mean(self, row_values: np.ndarray) -> float:
        return float(np.average(row_values, weights=self.weights))

    def compute_accuracy(self, probabilities: np.ndarray) -> float:
        """Return the weighted accuracy over the rows whose `probabilities` are not NaN."""
        is_scored = ~np.isnan(probabilities[:, 0])
        if not is_scored.any():
            return math.nan
        is_correct = probabilities.argmax(1) == self.labels
        return self.select_rows(is_scored).compute_weighted_mean(is_correct[is_scored])


def fit_leaf_index_layers(
    feature_matrix: np.ndarray,
    context: TrainingContext,
    layer_candidates: Sequence[LayerCandidates],
    tolerance: float,
    one_hot: bool,
    existing_layers: Sequence[FittedLayer] = (),
) -> list[FittedLayer]:
    """Extend `existing_layers` by one layer for each item of `layer_candidates`.

    This is the paper's method: the only inputs of a layer are the leaf indices of the previous one.
    """
    stack = list(existing_layers)
    unapplied_layers = [Layer(fitted.layer.forest) for fitted in existing_layers]
    for candidates in layer_candidates:
        feature_matrix = apply_layers(unapplied_layers, feature_matrix, context.threads)
        # Only the top layer keeps its leaf values.
        stack = [FittedLayer(Layer(layer.forest), accuracy) for layer, accuracy in stack]
        layer_context, is_one_hot = context.reseed_for_layer(len(stack)), one_hot and bool(stack)
        tree_count, depth = _select_layer_size(feature_matrix, layer_context, candidates, tolerance, is_one_hot)
        forest = layer_context.fit_forest(feature_matrix, tree_count, depth, one_hot=is_one_hot)
        layer, probabilities = layer_context.fit_leaf_values(forest, feature_matrix)
        stack.append(FittedLayer(layer, layer_context.compute_accuracy(probabilities)))
        unapplied_layers = [Layer(forest)]
    return stack


def _select_layer_size(
    feature_matrix: np.ndarray, context: TrainingContext, candidates: LayerCandidates, tolerance: float, one_hot: bool
) -> tuple[int, int]:
    """Return the (tree count, depth) with the smallest product within `tolerance` of the best out-of-bag accuracy."""
    if len(candidates.trees) == len(candidates.depths) == 1:
        return candidates.trees[0], candidates.depths[0]
    scores = {}
    for depth in candidates.depths:
        forest = context.fit_forest(feature_matrix, max(candidates.trees), depth, one_hot=one_hot)
        for tree_count in candidates.trees:
            scores[tree_count, depth] = context.score_forest(forest.truncate(tree_count), feature_matrix)
    acceptable_sizes = (size for size, score in scores.items() if score >= max(scores.values()) - tolerance)
    return min(acceptable_sizes, key=lambda size: (math.prod(size), size))


def fit_cascade(
    feature_matrix: np.ndarray, context: TrainingContext, tree_count: int, depth: int
) -> tuple[list[FittedLayer], list[float]]:
    """Select the number of layers on a holdout set, then fit that many on all rows.

    Returns the layers, and the holdout accuracy after each layer that was evaluated.
    """
    order = np.random.default_rng([context.seed, 0, 2]).permutation(len(feature_matrix))
    holdout_rows, training_rows = np.split(order, [len(order) // _HOLDOUT_DIVISOR])
    trial_context = context.select_rows(training_rows)
    min_leaf = _select_min_leaf(feature_matrix[training_rows], trial_context, min(tree_count, _MAX_PILOT_TREES), depth)
    layer_count = 1
    accuracies: list[float] = []
    if len(holdout_rows) > 1:
        layer_count, accuracies = _select_layer_count(
            _iter_cascade_layers(feature_matrix[training_rows], trial_context, tree_count, depth, min_leaf),
            feature_matrix[holdout_rows],
            context.select_rows(holdout_rows),
        )
    layers = _iter_cascade_layers(feature_matrix, context, tree_count, depth, min_leaf)
    return list(itertools.islice(layers, layer_count)), accuracies


def _select_min_leaf(feature_matrix: np.ndarray, context: TrainingContext, tree_count: int, depth: int) -> int:
    def score_min_leaf(min_leaf: int) -> float:
        forest = context.fit_forest(feature_matrix, tree_count, depth, min_leaf=min_leaf)
        return context.score_forest(forest, feature_matrix)

    return max(_MIN_LEAF_CANDIDATES, key=score_min_leaf)


def _select_layer_count(
    trial_layers: Iterator[FittedLayer], feature_matrix: np.ndarray, context: TrainingContext
) -> tuple[int, list[float]]:
    """Count the layers before the first whose gain in accuracy is not significant by McNemar's test."""
    correct_by_layer: list[np.ndarray] = []
    accuracies: list[float] = []
    votes = np.zeros((len(feature_matrix), context.class_count))
    for layer, _ in itertools.islice(trial_layers, _MAX_AUTO_LAYERS):
        feature_matrix = layer.transform(feature_matrix, context.threads)
        votes += feature_matrix[:, layer.passthrough_count :]
        correct_by_layer.append((votes.argmax(1) == context.labels).astype(float))
        accuracies.append(context.compute_weighted_mean(correct_by_layer[-1]))
        if len(correct_by_layer) > 1:
            gains = (correct_by_layer[-1] - correct_by_layer[-2]) * context.weights
            if gains.sum() <= _CRITICAL_Z_SCORE * np.linalg.norm(gains):
                return len(accuracies) - 1, accuracies
    return len(accuracies), accuracies


def _iter_cascade_layers(
    feature_matrix: np.ndarray, context: TrainingContext, tree_count: int, depth: int, min_leaf: int
) -> Iterator[FittedLayer]:
    """Fit layers indefinitely, each on the original features and the previous layer's out-of-bag probabilities."""
    feature_count = feature_matrix.shape[1]
    for layer_index in itertools.count():
        layer_context = context.reseed_for_layer(layer_index)
        forest = layer_context.fit_forest(feature_matrix, tree_count, depth, min_leaf=min_leaf)
        layer, probabilities = layer_context.fit_leaf_values(forest, feature_matrix)
        accuracy = layer_context.compute_accuracy(probabilities)
        yield FittedLayer(replace(layer, passthrough_count=feature_count), accuracy)
        feature_matrix = np.hstack([feature_matrix[:, :feature_count], probabilities])
