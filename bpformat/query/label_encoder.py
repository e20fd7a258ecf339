"""Conversion of labels to vote columns, and of vote sums to predictions."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.binding import bind_kernel
from bpformat._utils.jit import bare_kernel
from bpformat.core.metadata import DatasetMetadata, StoredClassWeight
from bpformat.core.row_source import RowReader, RowSource
from bpformat.errors import InputError
from bpformat.search.voting import fill_selected_classes
from bpformat.tables.arrays import decode_array, find_labeled_rows, from_numpy, get_values
from bpformat.tables.field import to_record_values
from bpformat.typing import ValueArray

type Classes = list[Any]
"""The sorted classes of one target, as record values."""


def merge_classes(values: Iterable[Any]) -> Classes:
    """Return the sorted classes of `values`. The first Unicode form of a label represents the others."""
    first_forms: dict[object, Any] = {}
    for value in values:
        first_forms.setdefault(get_class_key(value), value)
    return sorted(first_forms.values())


def get_class_key(value: object) -> object:
    """Return a key that is equal for all Unicode forms of one label."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def factorize_classes(chunks: Iterable[pa.Array]) -> tuple[Classes, list[np.ndarray]]:
    """Return the sorted classes that occur in a column, and the int32 class indices of each of its chunks."""
    dictionaries, used_values = [], list[Any]()
    for chunk in chunks:
        encoded = chunk if isinstance(chunk, pa.DictionaryArray) else chunk.dictionary_encode()
        values, indices = to_record_values(encoded.dictionary), get_values(encoded.indices)
        is_used = np.zeros(len(values), bool)  # A dictionary may list a class whose rows were all deleted.
        is_used[indices] = True
        used_values.extend(values[index] for index in np.flatnonzero(is_used))
        dictionaries.append((values, indices))
    classes = merge_classes(used_values)
    lookup = {get_class_key(value): index for index, value in enumerate(classes)}
    return classes, [
        np.array([lookup.get(get_class_key(value), 0) for value in values], np.int32)[indices]
        for values, indices in dictionaries
    ]


def find_class_indices(values: Iterable[object], classes: Classes) -> np.ndarray:
    """Return the index of each record value in `classes`."""
    lookup = {get_class_key(value): index for index, value in enumerate(classes)}
    return np.array([lookup[get_class_key(value)] for value in values], np.int32)


def compute_class_weights(class_weight: StoredClassWeight, classes: Classes, counts: np.ndarray) -> np.ndarray | None:
    """Weight classes as scikit-learn does: "balanced" equalizes their totals, and an unlisted class has weight 1."""
    if class_weight is None:
        return None
    if isinstance(class_weight, str):
        return counts.sum() / (len(counts) * counts)
    weight_by_class = {get_class_key(value): weight for value, weight in class_weight}
    return np.array([weight_by_class.get(get_class_key(value), 1.0) for value in classes])


def normalize_votes(vote_sums: np.ndarray, class_weights: np.ndarray | None) -> np.ndarray:
    """Convert the result of `sum_votes` to class probabilities or means, which are NaN without a voter."""
    sums, totals = vote_sums[..., :-1], vote_sums[..., -1:]
    if class_weights is not None:
        sums = sums * class_weights
        totals = sums.sum(axis=-1, keepdims=True)
    return sums / (totals if np.count_nonzero(totals) == totals.size else np.where(totals, totals, np.nan))


class LabelEncoder:
    """Defines the vote columns of a dataset: one per target in regression, else one per class of each target."""

    def __init__(self, metadata: DatasetMetadata, classes: Sequence[Classes], class_counts: np.ndarray | None) -> None:
        """`classes` is empty in regression. `class_counts` is needed only if the dataset has class weights."""
        if not metadata.targets:
            raise InputError("This file has no labels, so it can only search; compress with target= to predict.")
        self._targets, self.classes = metadata.targets, classes
        self.class_offsets = lengths_to_offsets(list(map(len, classes)))
        self._class_ranges = list(pairwise(self.class_offsets.tolist()))
        self.output_count = int(self.class_offsets[-1]) if classes else len(metadata.targets)
        self.class_weights = (
            None if class_counts is None else compute_class_weights(metadata.class_weight, classes[0], class_counts)
        )

    @cached_property
    def class_arrays(self) -> list[ValueArray]:
        """The classes of each target, in its own dtype."""
        return [
            # Converting text through Arrow would import pandas.
            np.array(classes, object) if field.type == "text" else field.to_numpy(field.from_record_values(classes))
            for field, classes in zip(self._targets, self.classes, strict=True)
        ]

    def decode_probabilities(self, vote_sums: np.ndarray) -> list[np.ndarray]:
        """Return an array of shape (n_queries, n_classes) for each target."""
        if not self.classes:
            raise InputError("Probabilities need a classification task, got regression; ask for quantiles.")
        probabilities = normalize_votes(vote_sums, self.class_weights)
        return [probabilities[:, start:stop] for start, stop in self._class_ranges]

    def decode_predictions(self, vote_sums: np.ndarray) -> list[ValueArray]:
        """Return an array of shape (n_queries,) for each target. A query without a voter gets a missing value."""
        votes = vote_sums if self.class_weights is None else vote_sums[:, :-1] * self.class_weights
        votes = np.ascontiguousarray(votes, np.float64)
        predictions: list[ValueArray] = []
        if not self.classes:
            for target in range(self.output_count):
                predictions.append(means := np.zeros(len(votes)))
                _bind_means()(votes, target, means)
            return predictions
        for target, (start, stop) in enumerate(self._class_ranges):
            indices = np.zeros(len(votes), np.int64)
            if _bind_selection()(votes, start, stop, indices) or vote_sums[:, -1].all():
                predictions.append(self.class_arrays[target].take(indices))
            else:
                field, indices_or_null = self._targets[target], from_numpy(indices, vote_sums[:, -1] == 0)
                predictions.append(field.to_numpy(field.from_record_values(self.classes[target]).take(indices_or_null)))
        return predictions

    def encode_labels(self, columns: Sequence[pa.Array]) -> np.ndarray:
        """Convert one column of stored labels for each target to [row, target]: values, or vote columns."""
        if not self.classes:
            return np.stack(list(map(get_values, columns)), axis=1, dtype=np.float64)
        vote_columns = []
        for column, classes, offset in zip(columns, self.classes, self.class_offsets, strict=False):
            used_classes, [indices] = factorize_classes([column])
            vote_columns.append(offset + find_class_indices(used_classes, classes)[indices])
        return np.stack(vote_columns, axis=1)


@cache
def _bind_selection() -> Callable[[np.ndarray, int, int, np.ndarray], bool]:
    return bind_kernel(fill_selected_classes, examples=(np.zeros((0, 0)), 0, 0, np.zeros(0, np.int64)))


@cache
def _bind_means() -> Callable[[np.ndarray, int, np.ndarray], None]:
    return bind_kernel(_fill_means, examples=(np.zeros((0, 0)), 0, np.zeros(0)))


@bare_kernel
def _fill_means(vote_sums: np.ndarray, target: int, means: np.ndarray) -> None:
    for query in range(len(means)):
        means[query] = vote_sums[query, target] / vote_sums[query, -1] if vote_sums[query, -1] else np.nan


def read_labeled_mask(row_reader: RowReader) -> np.ndarray:
    """Return the mask of the rows that can vote: those with a label for every target."""
    return find_labeled_rows(list(map(row_reader.read_column, row_reader.metadata.label_columns)))


def encode_stored_labels(row_source: RowSource) -> tuple[LabelEncoder, list[np.ndarray]]:
    """Return the label encoder, and each segment's labels as `sum_votes` takes them: values or vote columns."""
    metadata, classes = row_source.metadata, list[Classes]()
    is_classification = metadata.task == "classification"
    labels = np.empty((row_source.row_count, len(metadata.targets)), np.int32 if is_classification else np.float64)
    segment_labels = np.split(labels, row_source.partition_offsets[1:])[:-1]
    masks: list[Any] = [slice(None)] * len(segment_labels)
    if metadata.missing_labels:
        labels[:] = -1  # An unlabeled row never votes.
        masks = np.split(read_labeled_mask(row_source), row_source.partition_offsets[1:])[:-1]
    for target, position in enumerate(metadata.label_columns):
        chunks = row_source.iter_column_chunks(position)
        if metadata.missing_labels:
            chunks = (decode_array(chunk).filter(from_numpy(mask)) for chunk, mask in zip(chunks, masks, strict=True))
        if is_classification:
            target_classes, class_indices = factorize_classes(chunks)
            values = (indices + sum(map(len, classes[:target])) for indices in class_indices)
            classes.append(target_classes)
        else:
            values = (get_values(decode_array(chunk)) for chunk in chunks)
        for destination, mask, chunk_values in zip(segment_labels, masks, values, strict=True):
            destination[mask, target] = chunk_values
    class_counts = None if metadata.class_weight is None else np.bincount(labels[labels >= 0])
    return LabelEncoder(metadata, classes, class_counts), segment_labels
