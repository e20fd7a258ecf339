"""Profiling of a table before compression."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from bpformat._utils.validation import validate_choice
from bpformat.errors import InputError
from bpformat.tables.arrays import find_labeled_rows, from_numpy, is_text
from bpformat.tables.chunks import Chunk
from bpformat.tables.converter import ABSENT, FeatureConverter
from bpformat.tables.field import Field
from bpformat.tables.ids import require_unique_ids
from bpformat.tables.inference.column_types import TypedTable
from bpformat.tables.inference.features import infer_features
from bpformat.tables.inference.leakage import check_target_leakage
from bpformat.tables.inference.lossless import SourceTypes, find_lossless_positions, stores_all_columns
from bpformat.tables.inference.roles import ColumnRoles, FeatureChunk
from bpformat.tables.inference.sampling import sample_row_indices, take_rows
from bpformat.tables.inference.targets import (
    infer_task,
    require_no_missing,
    split_target,
)
from bpformat.tables.io.resolve import resolve_table
from bpformat.tables.matrix_rules import apply_matrix_rule
from bpformat.tables.parsing.cell_parser import read_verbatim_text
from bpformat.tables.schema import FeatureIndices, Schema
from bpformat.tables.table import Table
from bpformat.typing import TASKS, ColumnName, ColumnNames, Lossless, StrPath, TableLike, TargetLike, Task

MAX_SAMPLE_CELLS = 1 << 25
MIN_SAMPLE_ROWS = 256


@dataclass(frozen=True, eq=False)
class TableProfile:
    """The types, task and training sample of a table. It is valid within the `with` block of `profile_table`."""

    typed_table: TypedTable
    roles: ColumnRoles
    task: Task | None
    targets: list[Field]
    id: Field | None
    kept: list[Field]
    schema: Schema
    feature_positions: np.ndarray | None
    """The table position of each feature, or None if the schema was passed in rather than inferred."""
    sample_chunks: list[Chunk]
    """The training sample. It is empty if the schema was passed in."""
    sample_labels: list[pa.Array]
    """The labels of the training sample, with one array per target."""
    has_missing_labels: bool

    @property
    def row_count(self) -> int:
        return self.typed_table.row_count

    @property
    def source_bytes(self) -> int | None:
        return self.typed_table.table.source_bytes

    def build_sample_matrix(self, schema: Schema | None = None) -> np.ndarray:
        """Return the feature matrix of the training sample, in the row order of `sample_labels`."""
        return self.build_matrix(self.sample_chunks, schema or self.schema)

    def build_subsample_matrix(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the feature matrix of the training sample's rows at the sorted `row_indices`."""
        return self.build_matrix(take_rows(self.sample_chunks, row_indices), self.schema)

    def build_matrix(self, chunks: Sequence[Chunk], schema: Schema) -> np.ndarray:
        """Convert chunks of this table to one feature matrix: float32, unless a chunk needs float64."""
        converter, row_offset = self._create_converter(schema, None), 0
        matrix: np.ndarray = np.empty((sum(chunk.row_count for chunk in chunks), len(schema.features)), np.float32)
        for chunk in chunks:
            block = converter.convert(chunk)
            if block.itemsize > matrix.itemsize:
                filled_rows, matrix = matrix[:row_offset], np.empty(matrix.shape, np.float64)
                matrix[:row_offset] = filled_rows
            matrix[row_offset : row_offset + chunk.row_count] = block
            row_offset += chunk.row_count
        return matrix

    def iter_chunks(self, schema: Schema, required_features: FeatureIndices = None) -> Iterator[FeatureChunk]:
        """Iterate over all rows in order. `schema` is this profile's, possibly pruned or reordered."""
        converter = self._create_converter(schema, required_features)
        chunks = self.typed_table.iter_chunks(sorted({*converter.positions, *self.roles.stored_positions}))
        return self.roles.convert_chunks(chunks, converter, self._read_stored_column)

    def _read_stored_column(self, chunk: Chunk, position: int) -> pa.Array:
        if (field := self._lossless_fields.get(position)) and not chunk.parse_options:
            return field.cast_column(chunk.get_column(position))
        if field and chunk.parse_options and field.type == "text" and position in self._kept_positions:
            return read_verbatim_text(chunk.get_unparsed_column(position), chunk.parse_options)
        return self.typed_table.read_column(chunk, position)

    @cached_property
    def _kept_positions(self) -> set[int]:
        return set(self.roles.kept)

    @cached_property
    def _lossless_fields(self) -> dict[int, Field]:
        fields = [*self.targets[: len(self.roles.targets)], *filter(None, [self.id]), *self.kept]
        pairs = zip(self.roles.stored_positions, fields, strict=True)
        return {position: field for position, field in pairs if field.source_type}

    def _create_converter(self, schema: Schema, required_features: FeatureIndices) -> FeatureConverter:
        if self.feature_positions is None:
            return schema.create_converter(self.typed_table.table, required_features, self.roles.non_feature_positions)
        indices = schema.resolve_indices(required_features)
        return FeatureConverter(schema.features, self.feature_positions, indices, is_query=False)


@contextlib.contextmanager
def profile_table(
    table: TableLike,
    *,
    target: TargetLike | None = None,
    task: Task | None = None,
    id: ColumnName | None = None,
    keep: ColumnNames = (),
    drop: ColumnNames = (),
    lossless: Lossless = False,
    keeps_missing_labels: bool = False,
    schema: Schema | None = None,
    sample_rows: int = 100_000,
    seed: int = 0,
    spool_directory: StrPath | None = None,
    threads: int | None = None,
) -> Iterator[TableProfile]:
    """Infer a table's types and task. Unless `schema` is passed, also draw a training sample and infer the schema."""
    if task is not None:
        validate_choice("task", task, TASKS)
    table = resolve_table(table)
    if table.row_count == 0 or not table.names:
        raise InputError(f"{table.display_name} is empty; it needs at least one row and one column.", path=table.path)
    target_names, label_fields, separate_labels = split_target(target, table)
    roles = ColumnRoles.from_names(table, (target_names, id, keep, drop), separate_labels)
    table = roles.skip_unstorable_records(table)
    lossless_positions = find_lossless_positions(table, lossless, drop)
    roles = roles.add_lossless(lossless_positions)
    if schema is None:
        candidate_positions, passthrough_positions = _find_feature_candidates(table, roles), []
    else:
        schema = schema.adapt_to_table(table, roles.targets, roles.non_feature_positions)
        schema_positions = schema.find_positions(table, (), roles.non_feature_positions).tolist()
        candidate_positions, passthrough_positions = [], sorted({*schema_positions} - {ABSENT, *roles.stored_positions})
        if schema.matrix_rule and passthrough_positions and not (table.is_typed and table.is_repeatable):
            table = apply_matrix_rule(table, passthrough_positions, schema.matrix_rule)
    source_types = SourceTypes(table, lossless_positions, checks_axes=stores_all_columns(lossless))
    with roles.infer_types(
        source_types.table,
        list(dict.fromkeys([*candidate_positions, *roles.stored_positions])),
        task,
        passthrough_positions=passthrough_positions,
        spool_directory=spool_directory,
        threads=threads,
    ) as typed_table:
        yield _build_profile(
            typed_table,
            roles,
            source_types,
            keeps_missing_labels,
            label_fields,
            task,
            schema,
            candidate_positions,
            sample_rows,
            seed,
        )


def _find_feature_candidates(table: Table, roles: ColumnRoles) -> list[int]:
    """Return the positions of the columns without a role. `find_column` rejects duplicate names among them."""
    positions = [
        table.find_column(name)
        for position, name in enumerate(table.names)
        if position not in roles.non_feature_positions
    ]
    if not positions:
        raise InputError(
            f"{table.display_name} has no feature column: every column is named in target, id, keep or drop.",
            path=table.path,
        )
    return positions


def _build_profile(
    typed_table: TypedTable,
    roles: ColumnRoles,
    source_types: SourceTypes,
    keeps_missing_labels: bool,
    label_fields: list[Field],
    task: Task | None,
    schema: Schema | None,
    candidate_positions: list[int],
    sample_rows: int,
    seed: int,
) -> TableProfile:
    """Build the profile. The complete labels are local to this function, so they are freed before training."""
    separate_targets = zip(label_fields, roles.separate_labels, strict=True)
    targets = [field.drop_unused_categories([values]) for field, values in separate_targets]
    targets += source_types.create_fields(typed_table, roles.targets, allows_text=False)
    id = source_types.create_fields(typed_table, roles.id, allows_text=False)[0] if roles.id else None
    kept = source_types.create_fields(typed_table, roles.kept, allows_text=True)
    roles.check_label_count(typed_table.row_count)
    labels = _read_labels(typed_table, roles, id)
    labeled_rows = _find_training_rows(targets, labels, keeps_missing_labels)
    if has_missing_labels := labeled_rows is not None:
        labels = [values.take(from_numpy(labeled_rows)) for values in labels]
    task = infer_task(task, targets, labels)
    if schema is not None:
        return TableProfile(typed_table, roles, task, targets, id, kept, schema, None, [], [], has_missing_labels)

    sample_size = min(sample_rows, max(MIN_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(candidate_positions)))
    class_labels = labels[0] if task == "classification" and len(labels) == 1 else None
    row_indices = sample_row_indices(
        len(labels[0]) if labels else typed_table.row_count, sample_size, seed, class_labels
    )
    table_rows = row_indices if labeled_rows is None else labeled_rows[row_indices]
    sample_chunks = take_rows(typed_table.iter_chunks(candidate_positions), table_rows)
    sample_labels = [
        field.cast_column(values.take(from_numpy(row_indices))) for field, values in zip(targets, labels, strict=True)
    ]
    features = infer_features(typed_table, candidate_positions, sample_chunks, roles.exact_features)
    other_positions = sorted({*range(len(typed_table.table.names))} - {*features, *roles.targets})
    schema = Schema(tuple(features.values()), tuple(roles.targets), tuple(other_positions))
    profile = TableProfile(
        typed_table,
        roles,
        task,
        targets,
        id,
        kept,
        schema,
        np.array(list(features)),
        sample_chunks,
        sample_labels,
        has_missing_labels,
    )
    if task is not None:
        check_target_leakage(schema.names, profile.build_subsample_matrix, targets, sample_labels, task)
    return profile


def _read_labels(typed_table: TypedTable, roles: ColumnRoles, id: Field | None) -> list[pa.Array]:
    """Read all labels, and check in the same pass that no id is missing and that the ids are unique.

    Text labels are dictionary-encoded to save memory.
    """
    positions = [*roles.targets, *roles.id]
    arrays: dict[int, list[pa.Array]] = {position: [] for position in positions}
    for chunk in typed_table.iter_chunks(positions) if positions else ():
        for position in positions:
            values = typed_table.read_column(chunk, position)
            is_text_label = is_text(values.type) and position not in roles.id
            arrays[position].append(values.dictionary_encode() if is_text_label else values)
    if id:
        ids = pa.concat_arrays(arrays.pop(roles.id[0]))
        require_no_missing(id, ids, 0, "id")
        require_unique_ids(id.name, ids)
        del ids  # Lowers the peak memory while the labels are concatenated.
    return roles.separate_labels or [pa.concat_arrays(arrays.pop(position)) for position in roles.targets]


def _find_training_rows(targets: list[Field], labels: list[pa.Array], keeps_missing_labels: bool) -> np.ndarray | None:
    """Return the indices of the labeled rows, or None if every row is labeled."""
    if not any(column.null_count for column in labels):
        return None
    for field, column in () if keeps_missing_labels else zip(targets, labels, strict=True):
        require_no_missing(field, column, 0, "label")
    if not len(row_indices := np.flatnonzero(find_labeled_rows(labels))):
        raise InputError("No row has a label for every target; add labels, or omit target.")
    return row_indices
