"""Splitting of an in-memory table into training and test rows."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator, GroupKFold, KFold, StratifiedKFold, check_cv

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.progress import track_progress
from bpformat._utils.validation import to_list
from bpformat.errors import InputError, Notice
from bpformat.tables.alignment import check_index_order
from bpformat.tables.arrays import to_arrow
from bpformat.tables.chunks import Chunk
from bpformat.tables.inference.columns import read_typed_columns
from bpformat.tables.inference.targets import encode_classes, split_target
from bpformat.tables.io.records import skip_empty_records
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.tables.table import Table
from bpformat.training.config import TrainingConfig
from bpformat.training.labels import EncodedLabels
from bpformat.training.pipeline import convert_class_weight, open_profile
from bpformat.typing import ColumnLike, ColumnName, TableLike

type FoldsLike = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]
"""A fold count, a scikit-learn splitter, or pairs of training and test row indices."""

type GroupsLike = ColumnName | ColumnLike
"""The name of the group column, or each row's group."""


class Fold(NamedTuple):
    """One split of a table, with the configuration for compressing its training rows."""

    config: TrainingConfig
    training_table: Table
    training_labels: EncodedLabels
    test_table: Table
    test_labels: EncodedLabels


class Folds:
    """The folds of a table. Each has raw tables, so that even its schema is inferred without the test rows."""

    def __init__(
        self, table: TableLike, config: TrainingConfig, folds: FoldsLike, groups: GroupsLike | None, threads: int | None
    ) -> None:
        if config.target is None:
            raise InputError("Evaluation scores predictions, so it needs a target; pass target=.")
        with open_resolved_table(table) as table:
            has_target_columns = not isinstance(config.target, Iterator) and bool(split_target(config.target, table)[0])
            self.table = load_into_memory(skip_empty_records(table) if has_target_columns else table)
        check_index_order("groups", groups, self.table.index)
        self._chunks = list(self.table.iter_chunks())
        self._chunk_offsets = lengths_to_offsets([chunk.row_count for chunk in self._chunks])
        if isinstance(groups, str | Integral):
            group_column = cast("ColumnName", groups)
            groups = read_typed_columns(self.table, [group_column], exact=[group_column])[1][0]
            # The column is useless as a feature, because no test row's group occurs in training.
            if group_column not in [config.id, *to_list(config.keep)]:
                config = replace(config, drop=[*to_list(config.drop), group_column])
        with open_profile(self.table, replace(config, tune=False, tolerance=None), None, threads) as (profile, _):
            label_chunks = (chunk.labels for chunk in profile.iter_chunks(profile.schema, ()))
            label_columns = [pa.concat_arrays(chunks) for chunks in zip(*label_chunks, strict=True)]
            class_weight = convert_class_weight(config.class_weight, profile)
            self.labels = EncodedLabels.from_columns(label_columns, profile.task, class_weight)
            self.feature_count = len(profile.schema.features)
        # Labels that were passed as values, rather than as column names, must be split along with the table.
        self._external_labels: pa.Table | None = None
        if not has_target_columns:
            names = [f"target {index}" for index in range(len(label_columns))]
            self._external_labels = pa.table(label_columns, names)
        self.config = replace(config, task=profile.task)
        self._splits = _split_rows(self.labels, folds, groups, config.seed)

    def __iter__(self) -> Iterator[Fold]:
        with track_progress("Evaluating", len(self._splits), "folds") as advance:
            for training_indices, test_indices in self._splits:
                config = self.config
                if self._external_labels is not None:
                    config = replace(config, target=self._external_labels.take(training_indices))
                yield Fold(
                    config,
                    self._take_rows(training_indices),
                    self.labels[training_indices],
                    self._take_rows(test_indices),
                    self.labels[test_indices],
                )
                advance(1)

    def _take_rows(self, sorted_indices: np.ndarray) -> Table:
        indices_by_chunk = np.split(sorted_indices, np.searchsorted(sorted_indices, self._chunk_offsets[1:-1]))

        def read_chunks(positions: Sequence[int]) -> Iterator[Chunk]:
            for chunk, indices, offset in zip(self._chunks, indices_by_chunk, self._chunk_offsets, strict=False):
                if len(indices):
                    yield chunk.take(indices - offset)

        index = None if self.table.index is None else self.table.index[sorted_indices]
        return replace(self.table, read=read_chunks, row_count=len(sorted_indices), index=index)


def load_into_memory(source: TableLike) -> Table:
    """Read a table once, and return an equal table that is backed by memory."""
    with open_resolved_table(source) as table:
        chunks = list(table.iter_chunks())
    return replace(table, read=lambda _: chunks, row_count=sum(chunk.row_count for chunk in chunks), is_repeatable=True)


def suppress_notices() -> warnings.catch_warnings:
    """Ignore notices, which each fold would repeat after they were emitted for the entire table."""
    return warnings.catch_warnings(action="ignore", category=Notice)


def _split_rows(
    labels: EncodedLabels, folds: FoldsLike, groups: ColumnLike | None, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the sorted training and test row indices of each fold."""
    row_indices = np.arange(len(labels))
    group_indices = None if groups is None else _encode_groups(groups, len(labels))
    splitter = _create_splitter(int(folds), labels, group_indices, seed) if isinstance(folds, Integral) else folds
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            pairs = check_cv(splitter).split(row_indices, labels.values[:, 0], group_indices)
            splits = [(np.unique(row_indices[training]), np.unique(row_indices[test])) for training, test in pairs]
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(
            f"folds must be a count, a splitter, or pairs of training and test row indices ({error})."
        ) from None
    if not splits or not all(_is_valid_split(training, test) for training, test in splits):
        raise InputError("folds must give at least one split, each with non-empty, disjoint training and test rows.")
    return splits


def _is_valid_split(training_indices: np.ndarray, test_indices: np.ndarray) -> bool:
    return len(training_indices) > 0 and len(test_indices) > 0 and not np.isin(test_indices, training_indices).any()


def _encode_groups(groups: ColumnLike, row_count: int) -> np.ndarray:
    column = to_arrow(groups)
    if len(column) != row_count or column.null_count:
        raise InputError(
            f"groups must be a column name or have a non-missing value for each of the {row_count} rows, "
            f"got {len(column)} values with {column.null_count} missing."
        )
    return encode_classes(column)


def _create_splitter(
    fold_count: int, labels: EncodedLabels, group_indices: np.ndarray | None, seed: int
) -> BaseCrossValidator:
    if group_indices is not None:
        splitter_class, unit, max_fold_count = GroupKFold, "groups", int(group_indices.max()) + 1
    else:
        is_stratified = len(labels.classes) == 1 and np.bincount(labels.values[:, 0]).max() >= fold_count
        splitter_class, unit, max_fold_count = StratifiedKFold if is_stratified else KFold, "rows", len(labels)
    if not 2 <= fold_count <= max_fold_count:
        raise InputError(f"folds must be from 2 to the number of {unit}, {max_fold_count}, got {fold_count}.")
    return splitter_class(fold_count, shuffle=True, random_state=seed % (1 << 32))
