"""The model: a schema and a forest, which together encode a table's rows."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import msgpack
import numpy as np

from bpformat.forest.encoder import Encoder
from bpformat.forest.layers import Layer, apply_layers, find_used_columns, split_rows, validate_layers
from bpformat.forest.structure import Forest
from bpformat.tables.schema import Schema
from bpformat.typing import Codes, TableLike


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A forest with the schema of its features. This is the type of `Dataset.forest`.

    Pass it as ``forest=`` to give another file the same codes.
    """

    schema: Schema
    forest: Forest
    kind: str
    """The training algorithm (a `ForestKind`), or "imported"."""
    layers: tuple[Layer, ...] = ()
    """The lower layers of a deep forest, which transform a row before `forest` encodes it."""

    def __post_init__(self) -> None:
        validate_layers(len(self.schema.features), self.layers, self.forest)

    def __repr__(self) -> str:
        shape = f"{self.trees} trees of depth {self.depth}"
        layer = f" in layer {len(self.layers) + 1}," if self.layers else ""
        return f"<{self.kind} forest: {shape}{layer} over {len(self.schema.features)} columns>"

    @property
    def trees(self) -> int:
        """The number of trees."""
        return self.forest.tree_count

    @property
    def depth(self) -> int:
        """The number of bits per tree in a code."""
        return self.forest.depth

    @property
    def empty_codes(self) -> Codes:
        """The codes of zero rows."""
        return np.zeros((0, self.forest.code_bytes), np.uint8)

    @cached_property
    def used_features(self) -> np.ndarray:
        """The indices of the features that at least one split tests."""
        return find_used_columns(self.layers, self.forest)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two models if and only if their schemas and trees are."""
        record = [self.schema.to_record(), self.depth, arrays_to_bytes(self.forest.to_arrays())]
        digest = hashlib.sha256(msgpack.packb(record))
        for layer in self.layers:
            digest.update(msgpack.packb(arrays_to_bytes(layer.to_arrays())))
        return digest.hexdigest()

    def encode_matrix(self, feature_matrix: np.ndarray, threads: int | None = None) -> Codes:
        """Encode a feature matrix."""
        if not self.layers:
            return self._encoder.encode(feature_matrix, threads)
        outputs = (apply_layers(self.layers, chunk, threads) for chunk in split_rows(self.layers, feature_matrix))
        return np.concatenate([self._encoder.encode(output, threads) for output in outputs])

    def create_row_encoder(self, code: Codes) -> Callable[[np.ndarray], None]:
        """Return a function that encodes a feature matrix of one row into `code`, for one thread at a time."""
        if not self.layers:
            return self._encoder.create_row_encoder(code)
        return lambda feature_matrix: np.copyto(code, self.encode_matrix(feature_matrix, 1))

    def encode_table(self, table: TableLike, threads: int | None = None) -> Iterator[Codes]:
        """Encode any table, one chunk at a time."""
        return (self.encode_matrix(matrix, threads) for matrix in self.schema.iter_matrices(table, self.used_features))

    def prune_schema(self) -> "Model":
        """Drop the bin edges and categorical features' categories that no split uses: they reveal training values."""
        features = self.schema.features
        forests = [*(layer.forest for layer in self.layers), self.forest]
        visible_feature_counts = np.minimum.accumulate(
            [len(features), *(layer.passthrough_count for layer in self.layers)]
        )
        thresholds = [forest.thresholds.copy() for forest in forests]
        used_edges = {}
        for index in (index for index, feature in enumerate(features) if feature.bin_edges is not None):
            # A threshold on a binned feature is an edge's index plus 0.5. These views are renumbered in place.
            views = []
            for level in np.flatnonzero(visible_feature_counts > index).tolist():
                view = thresholds[level][slice(*forests[level].threshold_offsets[index : index + 2])]
                views.append(view[: np.searchsorted(view, np.inf)])
            used_edges[index] = np.unique(np.concatenate(views).astype(np.int64))
            for view in views:
                view[:] = np.searchsorted(used_edges[index], view.astype(np.int64)) + 0.5
        if used_edges:
            forests = [replace(forest, thresholds=values) for forest, values in zip(forests, thresholds, strict=True)]
        unused_features = np.delete(np.arange(len(features)), self.used_features).tolist()
        no_categories = {index: () for index in unused_features if features[index].is_categorical}
        schema = self.schema.select_bin_edges(used_edges).reorder_categories(no_categories)
        *lower_forests, top_forest = forests
        layers = tuple(map(Layer.replace_forest, self.layers, lower_forests, strict=True))
        return Model(schema, top_forest, self.kind, layers)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.forest)


def arrays_to_bytes(arrays: dict[str, np.ndarray]) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in arrays.items()}
