"""The training sample, and training on it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import select_range
from bpformat.core.metadata import StoredClassWeight
from bpformat.core.model import Model
from bpformat.forest.structure import Forest
from bpformat.tables.arrays import find_labeled_rows, from_numpy
from bpformat.tables.inference.profile import MAX_SAMPLE_CELLS, MIN_SAMPLE_ROWS, TableProfile
from bpformat.tables.inference.sampling import sample_row_indices
from bpformat.tables.schema import Schema
from bpformat.training.config import TrainingConfig
from bpformat.training.labels import EncodedLabels


def limit_sample_size(row_count: int, column_count: int) -> int:
    """Reduce `row_count` so that a sample of a wide table fits in bounded memory."""
    return min(row_count, max(MIN_SAMPLE_ROWS, MAX_SAMPLE_CELLS // column_count))


@dataclass(frozen=True)
class TrainingSample:
    """A sample of a table's rows, as a feature matrix and labels."""

    schema: Schema
    feature_matrix: np.ndarray
    labels: EncodedLabels | None

    @classmethod
    def from_profile(cls, profile: TableProfile, class_weight: StoredClassWeight) -> Self:
        """Use the sample from which the profile inferred its schema."""
        labels = EncodedLabels.from_columns(profile.sample_labels, profile.task, class_weight) if profile.task else None
        return cls(profile.schema, profile.build_sample_matrix(), labels)

    @classmethod
    def draw_for_model(
        cls, profile: TableProfile, class_weight: StoredClassWeight, model: Model, config: TrainingConfig
    ) -> Self:
        """Draw a sample with the schema of a fitted model."""
        sample_size = limit_sample_size(config.sample_row_count, len(model.schema.features))
        row_indices = sample_row_indices(profile.row_count, sample_size, config.seed, None)
        matrices, label_chunks, offset = [], [], 0
        for chunk in profile.iter_chunks(model.schema, model.used_features):
            local_indices = select_range(row_indices, offset, len(chunk.feature_matrix))
            local_indices = local_indices[find_labeled_rows(chunk.labels)[local_indices]]
            offset += len(chunk.feature_matrix)
            matrices.append(chunk.feature_matrix[local_indices])
            label_chunks.append([column.take(from_numpy(local_indices)) for column in chunk.labels])
        columns = [pa.concat_arrays(chunks) for chunks in zip(*label_chunks, strict=True)]
        labels = EncodedLabels.from_columns(columns, profile.task, class_weight)
        return cls(model.schema, np.concatenate(matrices), labels)

    def select_rows(self, row_indices: np.ndarray) -> Self:
        return replace(
            self, feature_matrix=self.feature_matrix[row_indices], labels=self.labels and self.labels[row_indices]
        )

    def train_forest(
        self, config: TrainingConfig, threads: int | None, row_indices: np.ndarray | None = None
    ) -> Forest:
        """Train a forest. When tuning, train on a subsample of `row_indices`, or of all rows for None."""
        from bpformat.forest.training import train_forest

        options: dict[str, Any] = {
            "kind": config.forest_kind,
            "trees": config.resolve_tree_count(len(self.schema.features)),
            "depth": config.tree_depth,
            "seed": config.seed,
            "threads": threads,
            "is_categorical": self.schema.unordered_category_counts > 2,
            **config.hyperparameters,
        }
        if self.labels is None:
            return train_forest(self.feature_matrix, None, task=None, **options)
        feature_matrix, labels = self.feature_matrix, self.labels
        if config.needs_validation:
            row_indices = np.arange(len(feature_matrix)) if row_indices is None else row_indices
            row_indices = row_indices[labels[row_indices].sample_rows(config.training_row_count, config.seed)]
            feature_matrix, labels = feature_matrix[row_indices], labels[row_indices]
        return train_forest(feature_matrix, labels.values, task=labels.task, weights=labels.row_weights, **options)
