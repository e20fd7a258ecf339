"""Drift: the distance between each feature's distribution in new rows and its reference distribution."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from bpformat.core.model import Model
from bpformat.core.row_source import RowReader
from bpformat.errors import InputError, emit_notice
from bpformat.query.checks.reference import Reference, ValueReader, build_references, find_present_features
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, FloatArray, IntArray, TableLike

if TYPE_CHECKING:
    import pandas as pd

    from bpformat.tables.inference.roles import FeatureChunk

_COLUMNS = ["distance", "missing_rate", "stored_missing_rate", "out_of_range_rate", "drifted"]
_MIN_DISTANCE = 0.05  # Beyond the sampling error. It also covers the rounding of the stored quantiles.
_FALSE_POSITIVE_RATE = 1e-5  # For all columns together.
_MIN_MONITORED_ROWS = 100
_MAX_MONITORED_ROWS = 2048
_MAX_MONITORED_FEATURES = 64
_MAX_REPORTED_COLUMNS = 3


def measure_drift(row_reader: RowReader, table: TableLike) -> "pd.DataFrame":
    """Compare all rows of `table` with the references, in one pass."""
    with open_resolved_table(table) as resolved:
        return _measure_table(row_reader, resolved)


def _measure_table(row_reader: RowReader, table: Table) -> "pd.DataFrame":
    import pandas as pd

    model = row_reader.metadata.model
    features, indices = model.schema.features, find_present_features(model, table)
    references = build_references(row_reader, indices)
    ranges = {index: limits for index, reference in references.items() if (limits := reference.value_range)}
    event_counts = {index: np.zeros(len(reference.min_rates), np.int64) for index, reference in references.items()}
    missing_counts, out_of_range_counts, row_count = np.zeros(len(features)), dict.fromkeys(ranges, 0), 0
    reader = ValueReader(model.schema, table, indices)
    for matrix, value_matrix in reader:
        row_count += len(matrix)
        missing_counts += np.isnan(matrix).sum(axis=0)
        for index, reference in references.items():
            event_counts[index] += reference.count_events(matrix[:, index].astype(np.float64))
        for index, (low, high) in ranges.items():
            values = value_matrix[:, index].astype(np.float64)
            out_of_range_counts[index] += int(np.count_nonzero((values < low) | (values > high)))
    if not row_count:
        raise InputError(f"Drift needs at least one row, but {table.display_name} has none.", path=table.path)

    records = []
    for index in indices:
        unseen_count = reader.converter.unseen_counts[index].total()  # These are NaN in the matrix.
        distance, stored_missing_rate, out_of_range_count, is_drifted = math.nan, math.nan, math.nan, False
        if index in references:
            reference = references[index]
            distance = _compute_distance(reference, event_counts[index] / row_count)
            is_drifted = distance > _compute_threshold(reference, row_count, len(references))
            stored_missing_rate = reference.missing_rate
            out_of_range_count = (
                unseen_count if features[index].categories else out_of_range_counts.get(index, math.nan)
            )
        missing_rate = (missing_counts[index] - unseen_count) / row_count
        records.append((distance, missing_rate, stored_missing_rate, out_of_range_count / row_count, is_drifted))
    return pd.DataFrame(records, pd.Index([features[index].name for index in indices], name="column"), _COLUMNS)


class DriftMonitor:
    """Checks a random sample of the rows that an update adds, at a cost that is independent of the dataset's size."""

    def __init__(self, row_reader: RowReader) -> None:
        self._row_reader = row_reader
        self._drifted_names: list[ColumnName] = []

    def observe_chunks(self, chunks: Iterable["FeatureChunk"]) -> Iterator["FeatureChunk"]:
        """Yield `chunks` unchanged, and compare their rows with the dataset after the last one."""
        model, rng = self._row_reader.metadata.model, np.random.default_rng(0)
        indices = _select_monitored_features(model)
        keys, sample = np.zeros(0), np.zeros((0, len(indices)))
        for chunk in chunks:  # The rows with the smallest random keys are a uniform sample.
            chunk_keys = rng.random(len(chunk.feature_matrix))
            row_indices = _find_smallest_keys(chunk_keys)
            keys = np.append(keys, chunk_keys[row_indices])
            sample = np.concatenate([sample, chunk.feature_matrix[np.ix_(row_indices, indices)]])
            selected = _find_smallest_keys(keys)
            keys, sample = keys[selected], sample[selected]
            yield chunk
        if len(sample) >= _MIN_MONITORED_ROWS:
            self._drifted_names = self._find_drifted_columns(
                dict(zip(indices.tolist(), sample.T, strict=True)), len(sample)
            )

    def report_drift(self) -> None:
        """Emit a notice if the observed rows have drifted."""
        if names := self._drifted_names:
            quoted_names = ", ".join(map(repr, names[:_MAX_REPORTED_COLUMNS]))
            remainder = f" and {count} more" if (count := len(names) - _MAX_REPORTED_COLUMNS) > 0 else ""
            emit_notice(
                f"The appended rows have drifted in column{'s' * (len(names) > 1)} {quoted_names}{remainder}, so the "
                "forest may fit them poorly; see measure_drift, and refit by running compress on the old and new rows."
            )

    def _find_drifted_columns(self, columns: dict[int, FloatArray], row_count: int) -> list[ColumnName]:
        """Return the names of the drifted columns, by decreasing distance."""
        references, distances = build_references(self._row_reader, columns, min(4 * row_count, _MAX_MONITORED_ROWS)), {}
        for index, reference in references.items():
            distance = _compute_distance(reference, reference.count_events(columns[index]) / row_count)
            if distance > _compute_threshold(reference, row_count, len(references)):
                distances[self._row_reader.metadata.model.schema.names[index]] = distance
        return sorted(distances, key=distances.__getitem__, reverse=True)


def _find_smallest_keys(keys: FloatArray) -> IntArray:
    if len(keys) <= _MAX_MONITORED_ROWS:
        return np.arange(len(keys))
    return keys.argpartition(_MAX_MONITORED_ROWS)[:_MAX_MONITORED_ROWS]


def _select_monitored_features(model: Model) -> IntArray:
    """Return the features that the forest tests, or those of a wide table that it tests nearest to its roots."""
    if len(indices := model.used_features) <= _MAX_MONITORED_FEATURES:
        return indices
    forest = model.layers[0].forest if model.layers else model.forest
    weights = np.bincount(forest.column + 1, 0.5**forest.level, len(model.schema.features) + 1)[indices + 1]
    return indices[np.argsort(-weights, kind="stable")[:_MAX_MONITORED_FEATURES]]


def _compute_distance(reference: Reference, rates: FloatArray) -> float:
    """Return a lower bound on the Kolmogorov-Smirnov distance, or for categories on the total variation distance."""
    differences = np.maximum([rates - reference.max_rates, reference.min_rates - rates], 0)
    return min(1.0, float(differences.max() if reference.category_cells is None else differences.sum(axis=1).max()))


def _compute_threshold(reference: Reference, row_count: int, column_count: int) -> float:
    """Return the distance above which a sample of `row_count` rows has drifted.

    The sampling error follows from the Dvoretzky-Kiefer-Wolfowitz inequality. For categories it follows from
    McDiarmid's, around a bound on the expected distance.
    """
    variance = 1 / row_count + 1 / reference.row_count
    error = math.sqrt(variance / 2 * math.log(4 * column_count / _FALSE_POSITIVE_RATE))
    if (cells := reference.category_cells) is not None:
        # The schema's categories were selected on the reference's sample, so each adds error even in a shared cell.
        rates = reference.max_rates / reference.max_rates.sum()
        factors = (1 - rates) / row_count + (np.bincount(cells).clip(1) - rates) / reference.row_count
        error += float(np.sqrt(rates * factors).sum()) / 2
    return error + _MIN_DISTANCE
