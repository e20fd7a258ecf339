"""Type inference and sampling for a table whose partitions are read by different workers."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bpformat._utils.validation import to_list
from bpformat.errors import InputError
from bpformat.tables.arrays import get_values
from bpformat.tables.chunks import ArrowChunk
from bpformat.tables.field import Field, to_record_values
from bpformat.tables.inference.column_types import TypedTable, infer_types
from bpformat.tables.inference.lossless import SourceTypes, find_lossless_positions
from bpformat.tables.inference.roles import ColumnRoles
from bpformat.tables.inference.targets import require_no_missing
from bpformat.tables.table import Table
from bpformat.training.config import TrainingConfig
from bpformat.typing import ColumnName, Lossless, Task

_MAX_COUNTED_CLASSES = 1024
_MIN_ROWS_PER_CLASS = 32


class StoredColumns(NamedTuple):
    """The options that select the stored columns. Unlike a `TrainingConfig`, they are cheap to send to workers."""

    targets: list[ColumnName]
    task: Task | None
    id: ColumnName | None
    keep: list[ColumnName]
    drop: list[ColumnName]
    lossless: Lossless
    keeps_missing_labels: bool

    @classmethod
    def from_config(cls, config: TrainingConfig) -> Self:
        if getattr(config.target, "ndim", 0) and type(config.target).__name__ != "Index":
            raise InputError("With a client, target must name columns; put the labels in the table.")
        return cls(
            to_list(config.target),
            config.task,
            config.id,
            to_list(config.keep),
            to_list(config.drop),
            config.lossless,
            config.keeps_missing_labels,
        )

    def resolve_roles(self, table: Table) -> ColumnRoles:
        roles = ColumnRoles.from_names(table, (self.targets, self.id, self.keep, self.drop), [])
        return roles.add_lossless(self.find_lossless_positions(table))

    def find_lossless_positions(self, table: Table) -> list[int]:
        return find_lossless_positions(table, self.lossless, self.drop)

    def infer_types(self, table: Table, positions: list[int]) -> AbstractContextManager[TypedTable]:
        counted_column = () if positions else [0]  # One column must be read to count the rows.
        return self.resolve_roles(table).infer_types(
            table, positions, self.task, passthrough_positions=counted_column, threads=1
        )


class PartitionProfile(NamedTuple):
    row_count: int
    column_count: int
    fields: list[Field]
    """The fields of the targets, the id and the kept columns."""
    examples: list[pa.Array]
    """One value of each field, or one null if all of its values are null."""
    class_counts: Counter[Hashable] | None
    """None unless there is one target that may be a classification target."""
    has_missing_labels: bool


class SamplingPlan(NamedTuple):
    columns: StoredColumns
    rate: float
    rare_class_rates: dict[Hashable, float]


def profile_partition(table: Table, columns: StoredColumns) -> PartitionProfile | None:
    """Return None for a partition without rows."""
    if table.row_count == 0 or next(table.iter_chunks([0]), None) is None:
        return None
    roles = columns.resolve_roles(table)
    required_roles = dict.fromkeys(() if columns.keeps_missing_labels else roles.targets, "label")
    required_roles |= dict.fromkeys(roles.id, "id")
    source_types, has_missing_labels = SourceTypes(table, columns.find_lossless_positions(table)), False
    class_counts = Counter[Hashable]() if len(roles.targets) == 1 and columns.task != "regression" else None
    with columns.infer_types(source_types.table, roles.stored_positions) as typed:
        fields = source_types.create_fields(typed, [*roles.targets, *roles.id], allows_text=False)
        fields += source_types.create_fields(typed, roles.kept, allows_text=True)
        examples = [field.make_nulls(1) for field in fields]
        row_offset = 0
        for chunk in typed.iter_chunks(roles.stored_positions) if roles.stored_positions else ():
            for index, (field, position) in enumerate(zip(fields, roles.stored_positions, strict=True)):
                values = (
                    field.cast_column(chunk.get_column(position))
                    if field.source_type
                    else typed.read_column(chunk, position)
                )
                if position in required_roles:
                    require_no_missing(field, values, row_offset, required_roles[position])
                has_missing_labels |= position in roles.targets and values.null_count > 0
                if examples[index].null_count and values.null_count < len(values):
                    examples[index] = values.drop_null().take([0])
                if index == 0 and class_counts is not None:
                    classes, counts = values.drop_null().value_counts().flatten()
                    class_counts.update(dict(zip(to_record_values(classes), counts.to_pylist(), strict=True)))
                    class_counts = class_counts if len(class_counts) <= _MAX_COUNTED_CLASSES else None
            row_offset += chunk.row_count
        return PartitionProfile(typed.row_count, len(table.names), fields, examples, class_counts, has_missing_labels)


def unify_fields(profiles: Sequence[PartitionProfile]) -> list[Field]:
    """Return fields that fit the stored columns of every partition, by the rules for the chunks of one table."""
    names = [field.name for field in profiles[0].fields]
    if not names:
        return []
    table = Table(names, lambda _: map(_ExampleChunk, profiles), is_typed=False)
    with infer_types(table, range(len(names))) as typed:
        return [
            _restore_source_type(typed.get_field(index), [profile.fields[index] for profile in profiles])
            if any(not profile.examples[index].null_count for profile in profiles)
            else field
            for index, field in enumerate(profiles[0].fields)
        ]


def _restore_source_type(unified: Field, fields: Sequence[Field]) -> Field:
    """Return the lossless field of the partitions that have the type of `unified`, with the categories of all."""
    if not fields[0].source_type:
        return unified
    matching_fields = [field for field in fields if field.type == unified.type]
    if len({field.source_type for field in matching_fields}) != 1:
        return replace(unified, source_type=str(unified.arrow_type))
    categories = dict.fromkeys(value for field in matching_fields for value in field.categories)
    return replace(matching_fields[0], categories=tuple(categories))


def plan_sampling(profiles: Sequence[PartitionProfile], columns: StoredColumns, sample_size: int) -> SamplingPlan:
    """Choose the sampling rate, and higher rates for the classes that it would underrepresent."""
    rate = sample_size / sum(profile.row_count for profile in profiles)
    class_counts = Counter[Hashable]()
    for profile in profiles:
        if profile.class_counts is None:
            return SamplingPlan(columns, rate, {})
        class_counts.update(profile.class_counts)
    min_rows = min(_MIN_ROWS_PER_CLASS, max(1, sample_size // max(1, len(class_counts))))
    rare_rates = {
        value: min_rows / count for value, count in class_counts.items() if count * rate < min(min_rows, count)
    }
    return SamplingPlan(columns, rate, rare_rates)


def sample_partition(table: Table, plan: SamplingPlan, seed: list[int]) -> Table:
    """Sample unparsed rows, so that their types are inferred together with those of the other partitions."""
    generator, chunks, offset = np.random.default_rng(seed), [], 0
    row_rates = _compute_row_rates(table, plan) if plan.rare_class_rates else None
    for chunk in table.iter_chunks():
        rates = plan.rate if row_rates is None else row_rates[offset : offset + chunk.row_count]
        is_sampled = generator.random(chunk.row_count) < rates
        is_sampled[0] |= offset == 0  # Every partition contributes to type inference.
        if is_sampled.any():
            chunks.append(chunk.take(np.flatnonzero(is_sampled)))
        offset += chunk.row_count
    return replace(table, read=lambda _: chunks, row_count=None, is_typed=True, index=None)


def _compute_row_rates(table: Table, plan: SamplingPlan) -> np.ndarray:
    targets, rates = plan.columns.resolve_roles(table).targets, []
    with plan.columns.infer_types(table, targets) as typed:
        for chunk in typed.iter_chunks(targets):
            labels = typed.read_column(chunk, targets[0]).dictionary_encode()
            class_rates = [plan.rare_class_rates.get(value, plan.rate) for value in to_record_values(labels.dictionary)]
            indices = get_values(labels.indices.fill_null(len(class_rates)))
            rates.append(np.array([*class_rates, plan.rate], np.float32)[indices])
    return np.concatenate(rates)


class _ExampleChunk(ArrowChunk):
    """One row of example values, with the fields of the complete partition."""

    def __init__(self, profile: PartitionProfile) -> None:
        super().__init__(dict(enumerate(profile.examples)), 1)
        self._fields = profile.fields

    def get_field(self, position: int, name: ColumnName) -> Field:
        return self._fields[position]
