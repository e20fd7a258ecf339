"""Training tables, rows at a model's thresholds, and leaves in the model's own node numbering."""

import numpy as np
import pandas as pd

from bpformat.forest.encoder import Encoder
from bpformat.forest.ercp import get_node_columns


def make_numeric_table(missing_rate=0.15, row_count=400):
    rng = np.random.default_rng(0)
    feature_matrix = rng.normal(size=(row_count, 4)) * [1, 1e6, 1e-3, 1]
    feature_matrix[:, 3] = feature_matrix[:, 3].round()
    labels = (feature_matrix[:, 0] > 0) + (feature_matrix[:, 1] > 0) * 1 + (feature_matrix[:, 3] == 0)
    feature_matrix[:, :2][rng.random((row_count, 2)) < missing_rate] = np.nan
    return feature_matrix, (labels + np.isnan(feature_matrix[:, 0]) + (rng.random(row_count) < 0.2)) % 3


def make_categorical_frame(row_count=600):
    rng = np.random.default_rng(0)
    towns = [f"town {index}" for index in range(40)]
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "town": pd.Categorical(rng.choice([*towns[:-1], None], row_count), towns[::-1]),
            "age": rng.integers(90, size=row_count).astype(float),
            "floor": pd.Categorical(rng.choice([5, 9, 70], row_count)),
        }
    )
    return frame, (frame.town.cat.codes % 3 == 0) * 2.0 + (frame.floor == 9) + frame["size"] + frame.town.isna() * 2


def sample_near_thresholds(forest, feature_matrix, with_missing=True):
    """Sample rows of `feature_matrix`, and replace about half of the values by a threshold or an adjacent float."""
    rng = np.random.default_rng(1)
    queries = feature_matrix[rng.integers(len(feature_matrix), size=4000)]
    for column in range(forest.column_count):
        thresholds = forest.thresholds[forest.threshold_offsets[column] : forest.threshold_offsets[column + 1]]
        values = np.append(thresholds[np.abs(thresholds) < 1e30], [0, 1e-36, -1e-36])
        neighbors = [
            np.nextafter(values.astype(dtype), dtype(direction))
            for dtype in (np.float32, np.float64)
            for direction in (-np.inf, np.inf)
        ]
        values = np.concatenate([values, values.astype(np.float32), *neighbors])
        queries[:, column] = np.where(
            rng.random(len(queries)) < 0.5, rng.choice(values, len(queries)), queries[:, column]
        )
    return np.where(rng.random(queries.shape) < 0.1, np.nan, queries) if with_missing else queries


def to_feature_matrix(imported, table):
    frame = pd.DataFrame(table).copy()
    for column, values in imported.categories.items():
        indices = pd.Index(values).get_indexer(frame.iloc[:, column].astype(object))
        frame.isetitem(column, np.where(indices < 0, np.nan, indices))
    return frame.to_numpy(float)


def find_model_leaves(imported, table):
    forest = imported.forest
    leaves = Encoder(forest).find_leaves(to_feature_matrix(imported, table))
    return get_node_columns(forest)[leaves] - forest.tree_offsets[:-1]
