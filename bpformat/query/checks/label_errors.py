"""Label errors: stored labels that disagree with a prediction made without them.

The forest was fitted on these labels, so it tends to give mislabeled rows each other as neighbors. A cross-validated
model on the decoded features is much less affected by that than a leave-one-out vote.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bpformat._utils.arrays import split_range
from bpformat.core.row_source import RowReader
from bpformat.errors import InputError
from bpformat.query import decoding
from bpformat.query.checks.boosters import FOLD_COUNT, CrossValidator
from bpformat.query.checks.reference import read_exact_feature, sample_row_indices
from bpformat.query.engine import QueryEngine
from bpformat.query.label_encoder import LabelEncoder, normalize_votes, read_labeled_mask
from bpformat.tables.arrays import from_numpy
from bpformat.typing import FloatArray, IntArray

_MIN_ROWS = 10
_MAX_TRAINING_ROWS = 1 << 17
_MAX_TRAINING_CELLS = 1 << 23
_MAX_BOOSTED_OUTPUTS = 64  # The time of boosting grows with the number of classes or targets; that of a vote does not.
_VOTE_NEIGHBORS = 50


type _Predictions = Iterator[FloatArray]
"""Batches of class probabilities or means, of shape (n_rows, n_outputs), for the labeled rows in order."""


def find_label_errors(engine: QueryEngine) -> pd.DataFrame:
    """Return one row for each target of each labeled row, by decreasing score."""
    row_reader, metadata, encoder = engine.row_reader, engine.metadata, engine.backend.label_encoder
    is_labeled = read_labeled_mask(row_reader)
    row_indices = np.flatnonzero(is_labeled)
    if len(row_indices) < _MIN_ROWS:
        raise InputError(f"Finding label errors needs at least {_MIN_ROWS} labeled rows, got {len(row_indices)}.")
    columns = [row_reader.read_column(position).take(from_numpy(row_indices)) for position in metadata.label_columns]
    labels = encoder.encode_labels(columns)
    if encoder.classes:
        labels = labels - encoder.class_offsets[:-1]
    if metadata.model.layers or encoder.output_count > _MAX_BOOSTED_OUTPUTS:  # A deep forest cannot be decoded.
        batches = _iter_votes(engine, is_labeled)
    else:
        batches = _iter_cross_validated(row_reader, encoder, row_indices, labels)
    predicted, scores = _score_classes(batches, labels, encoder) if encoder.classes else _score_numbers(batches, labels)
    ids, frames = engine.ids[row_indices], []
    for index, (field, column) in enumerate(zip(metadata.targets, columns, strict=True)):
        values = encoder.class_arrays[index][predicted[:, index]] if encoder.classes else predicted[:, index]
        frame = pd.DataFrame(
            {"id": ids, "label": field.to_numpy(column), "predicted": values, "score": scores[:, index]}
        )
        frames.append(frame.assign(target=field.name) if len(columns) > 1 else frame)
    if len({frame["label"].dtype for frame in frames}) > 1 and encoder.classes:
        frames = [frame.astype({"label": object, "predicted": object}) for frame in frames]
    return pd.concat(frames).sort_values("score", ascending=False, kind="stable", ignore_index=True)


def _score_classes(batches: _Predictions, labels: IntArray, encoder: LabelEncoder) -> tuple[np.ndarray, FloatArray]:
    predicted, scores, row_offset = np.empty_like(labels), np.empty(labels.shape), 0
    for probabilities in batches:
        row_range = slice(row_offset, row_offset := row_offset + len(probabilities))
        by_target = np.split(probabilities, encoder.class_offsets[1:-1], axis=1)
        predicted[row_range] = np.column_stack([target.argmax(axis=1) for target in by_target])
        scores[row_range] = 1 - np.take_along_axis(probabilities, labels[row_range] + encoder.class_offsets[:-1], 1)
    return predicted, scores.clip(0, 1)


def _score_numbers(batches: _Predictions, labels: FloatArray) -> tuple[np.ndarray, FloatArray]:
    predicted = np.concatenate(list(batches))
    errors = abs(labels - predicted)
    mean_errors = (errors / len(errors)).sum(axis=0)  # Dividing first prevents overflow.
    return predicted, np.divide(errors, errors + mean_errors, out=np.zeros_like(errors), where=errors > 0)


def _iter_votes(engine: QueryEngine, is_labeled: np.ndarray) -> _Predictions:
    plan = engine.plan(_VOTE_NEIGHBORS, weights="uniform", is_vote=True)
    for queries in engine.iter_stored_queries(plan):
        for query_range in engine.split_vote_batches(len(queries)):
            batch = queries[query_range]
            yield normalize_votes(engine.sum_votes(plan, batch), None)[is_labeled[batch.row_indices]]


def _iter_cross_validated(
    row_reader: RowReader, encoder: LabelEncoder, row_indices: IntArray, labels: np.ndarray
) -> _Predictions:
    """Train one model for each fold on a sample, and predict each row with the model that did not see its fold."""
    model = row_reader.metadata.model
    folds = np.random.default_rng(1).permutation(len(labels)) % FOLD_COUNT
    max_rows = min(_MAX_TRAINING_ROWS, max(_MIN_ROWS, _MAX_TRAINING_CELLS // len(model.schema.features)))
    sample = sample_row_indices(len(labels), max_rows)
    validator = CrossValidator(
        np.concatenate(list(_iter_feature_matrices(row_reader, row_indices[sample]))),
        labels[sample] if encoder.classes else _clip_extreme_labels(labels[sample]),
        folds[sample],
        encoder,
        model.schema.unordered_category_counts > 0,
    )
    boosters = validator.fit_boosters(row_reader.threads)
    is_complete = len(sample) == len(labels)
    for matrix in [validator.matrix] if is_complete else _iter_feature_matrices(row_reader, row_indices):
        batch_folds, folds = np.split(folds, [len(matrix)])
        outputs = np.empty((len(matrix), encoder.output_count))
        for fold, booster in enumerate(boosters):
            outputs[batch_folds == fold] = booster.predict_outputs(matrix[batch_folds == fold])
        yield outputs


def _clip_extreme_labels(labels: FloatArray) -> FloatArray:
    """Limit the effect of a grossly wrong label on the predictions for similar rows."""
    low, high = np.quantile(labels, [0.05, 0.95], axis=0)
    margins = np.where(high > low, 3 * (high - low), np.inf)
    return labels.clip(low - margins, high + margins)


def _iter_feature_matrices(row_reader: RowReader, row_indices: IntArray) -> Iterator[FloatArray]:
    """Yield the encoded features of some rows: exact where they are stored, and otherwise probable."""
    model = row_reader.metadata.model
    for row_range in split_range(len(row_indices), decoding.compute_decode_rows(model)):
        [frame] = decoding.decode_features(row_reader, row_reader.take_codes(row_indices[row_range]))
        matrix = np.concatenate(list(model.schema.iter_matrices(frame)), dtype=np.float64)
        for index in range(len(model.schema.features)):
            if (values := read_exact_feature(row_reader, index, row_indices[row_range])) is not None:
                matrix[:, index] = values
        yield matrix
