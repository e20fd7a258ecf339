"""The layers of a deep forest, as specified in `spec/stacked.md`."""

from collections.abc import Buffer, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import split_range
from bpformat.errors import InputError
from bpformat.forest.encoder import Encoder
from bpformat.forest.leaf_values import LeafValues
from bpformat.forest.structure import ARRAY_TYPES, Forest

MAX_LAYERS = 256
_VALUES_PER_CHUNK = 1 << 23


@dataclass(frozen=True, eq=False)
class Layer:
    """A forest used as a feature transform.

    The output is the first `passthrough_count` input columns, followed by the layer's features: the leaf index in each
    tree, counted from the left, or, if `values` is set, the mean probability of each class over the trees.
    """

    forest: Forest
    values: LeafValues | None = None
    passthrough_count: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.passthrough_count <= self.forest.column_count:
            raise InputError(
                f"A layer's passthrough_count must be from 0 to {self.forest.column_count}, "
                f"got {self.passthrough_count}."
            )
        if self.values is not None and self.values.leaf_count != (leaf_count := int(self.forest.is_leaf.sum())):
            raise InputError(f"A layer must have values for {leaf_count} leaves, got {self.values.leaf_count}.")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Buffer]) -> Self:
        """Invert `to_arrays`. Each array may be any buffer that contains its bytes."""
        try:
            forest_arrays = {key: arrays[key] for key in ARRAY_TYPES if key in arrays}
            depth = np.frombuffer(arrays["depth"], "<i8").item()
            return cls.from_extras(Forest.from_arrays(depth, forest_arrays), arrays)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"A layer's arrays are malformed ({error}).") from None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all arrays that define the layer, by on-disk key."""
        return {"depth": np.array([self.forest.depth], "<i8"), **self.forest.to_arrays(), **self.to_extras()}

    @classmethod
    def from_extras(cls, forest: Forest, extras: Mapping[str, Buffer]) -> Self:
        """Invert `to_extras`."""
        values = LeafValues.from_arrays(extras) if "class_count" in extras else None
        return cls(forest, values, np.frombuffer(extras["passed"], "<i8").item())

    def to_extras(self) -> dict[str, np.ndarray]:
        """Return the arrays that do not belong to the forest, by on-disk key."""
        return {"passed": np.array([self.passthrough_count], "<i8"), **(self.values.to_arrays() if self.values else {})}

    def replace_forest(self, forest: Forest) -> Self:
        """Return the layer with `forest`, which must be another representation of the same trees."""
        return self if forest is self.forest else replace(self, forest=forest)

    @property
    def output_count(self) -> int:
        """The number of output columns."""
        return self.passthrough_count + (self.forest.tree_count if self.values is None else self.values.class_count)

    @cached_property
    def leaf_offsets(self) -> np.ndarray:
        """The forest-wide index of each tree's first leaf, followed by the leaf count."""
        tree_offsets = self.forest.tree_offsets
        return (tree_offsets + np.arange(len(tree_offsets))) // 2  # A tree has one more leaf than splits.

    def find_leaves(self, feature_matrix: np.ndarray, threads: int | None = None) -> NDArray[np.int32]:
        """Return the forest-wide leaf index of each row in each tree, with shape (n_rows, n_trees)."""
        return self._node_to_leaf_index[self._encoder.find_leaves(feature_matrix, threads)]

    def to_tree_leaf_indices(self, leaves: np.ndarray) -> np.ndarray:
        """Convert forest-wide leaf indices to indices within each tree."""
        return leaves - self.leaf_offsets[:-1].astype(np.int32)

    def transform(self, feature_matrix: np.ndarray, threads: int | None = None) -> NDArray[np.float64]:
        """Return the layer's output, with shape (n_rows, output_count)."""
        leaves = self.find_leaves(feature_matrix, threads)
        if self.values is None:
            features = self.to_tree_leaf_indices(leaves)
        else:
            features = self.values.average_probabilities(leaves, threads)
        return np.hstack([feature_matrix[:, : self.passthrough_count], features], dtype=np.float64)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.forest)

    @cached_property
    def _node_to_leaf_index(self) -> NDArray[np.int32]:
        return np.cumsum(self.forest.is_leaf, dtype=np.int32) - 1


def validate_layers(feature_count: int, layers: Sequence[Layer], top_forest: Forest) -> None:
    """Check that each forest has as many columns as its input. The first one's input has `feature_count`."""
    if len(layers) >= MAX_LAYERS:
        raise InputError(f"A deep forest must have at most {MAX_LAYERS} layers, got {len(layers) + 1}.")
    forests = [*(layer.forest for layer in layers), top_forest]
    input_counts = [feature_count, *(layer.output_count for layer in layers)]
    for forest, input_count in zip(forests, input_counts, strict=True):
        if forest.column_count != input_count:
            raise InputError(f"A forest expects {forest.column_count} input columns, got {input_count}.")


def find_used_columns(layers: Sequence[Layer], top_forest: Forest) -> np.ndarray:
    """Return the input columns of the first layer that a split in any layer tests."""
    used_columns = top_forest.used_columns
    for layer in reversed(layers):
        used_columns = np.union1d(layer.forest.used_columns, used_columns[used_columns < layer.passthrough_count])
    return used_columns


def apply_layers(layers: Sequence[Layer], feature_matrix: np.ndarray, threads: int | None) -> np.ndarray:
    """Transform `feature_matrix` by each layer in order."""
    for layer in layers:
        feature_matrix = layer.transform(feature_matrix, threads)
    return feature_matrix


def predict_proba(layers: Sequence[Layer], feature_matrix: np.ndarray, threads: int | None) -> np.ndarray:
    """Average the class probabilities of the layers that have leaf values. The shape is (n_rows, n_classes)."""
    probabilities = []
    for layer in layers:
        feature_matrix = layer.transform(feature_matrix, threads)
        if layer.values:
            probabilities.append(feature_matrix[:, layer.passthrough_count :])
    return reduce(np.add, probabilities) / len(probabilities)


def split_rows(layers: Sequence[Layer], feature_matrix: np.ndarray) -> list[np.ndarray]:
    """Split the rows into one or more chunks, small enough to bound the memory of every layer's output."""
    max_width = max(max(layer.output_count, layer.forest.tree_count) for layer in layers)
    rows_per_chunk = max(1, _VALUES_PER_CHUNK // max_width)
    return [feature_matrix[row_slice] for row_slice in split_range(max(1, len(feature_matrix)), rows_per_chunk)]
