"""The new values that `update_rows` sets, converted to the types of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

import pyarrow as pa

from bpformat._utils.optional import is_instance_of
from bpformat.api.update.validation import format_names, has_missing_labels, resolve_missing_labels
from bpformat.core.classes import create_class_matchers, describe_new_classes
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.core.type_promotion import make_promotable_fields, promote_field
from bpformat.errors import InputError
from bpformat.layouts.mapped.file import MappedRowSource
from bpformat.layouts.mapped.update import MappedUpdate
from bpformat.query.results import get_id_name
from bpformat.tables.arrays import ArrowArray
from bpformat.tables.ids import require_unique_ids
from bpformat.tables.inference.conformance import iter_conformed_chunks
from bpformat.tables.inference.targets import infer_task
from bpformat.tables.io.resolve import open_resolved_table, resolve_table
from bpformat.tables.schema import Schema
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, MissingLabels, TableLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Assignment:
    """New values for the rows with some distinct ids."""

    metadata: DatasetMetadata
    """The dataset's, with the field types that the values need."""
    ids: ArrowArray
    columns: dict[int, ArrowArray]
    """The values, by position in `metadata.fields`."""
    notices: list[str]
    """The messages to emit once the values are committed."""

    @classmethod
    def from_table(
        cls, files: Sequence[RowSource], dataset: RowSource, source: TableLike, missing_labels: MissingLabels | None
    ) -> Self:
        """Read all of `source`. `files` are the shards of `dataset`, or else only itself."""
        id_name = get_id_name(dataset.metadata)
        if is_instance_of(source, "pandas", "Series") and cast("pd.Series", source).index.name == id_name:
            source = cast("pd.Series", source).to_frame()  # Any other Series is one row.
        with open_resolved_table(source) as table:
            if table.index is not None and id_name in table.index.names and not table.has_column(id_name):
                table = resolve_table(cast("pd.DataFrame", source).reset_index())
            return cls._read_table(files, dataset, table, missing_labels)

    @classmethod
    def _read_table(
        cls, files: Sequence[RowSource], dataset: RowSource, table: Table, missing_labels: MissingLabels | None
    ) -> Self:
        metadata = dataset.metadata
        id_field = replace(metadata.id_field, name=get_id_name(metadata))
        mapped_files = (file for file in files if isinstance(file, MappedRowSource))
        matchers = create_class_matchers(
            dataset, [segment for file in mapped_files for segment in file.stored_segments]
        )
        positions = _find_assigned_positions(metadata, table, id_field.name)
        label_positions = [position for position in positions if position in metadata.label_columns]
        fields, promotable_fields = list(metadata.fields), make_promotable_fields(metadata)
        targets = [promotable_fields[position] for position in label_positions]
        id_chunks, value_chunks = list[pa.Array](), {position: list[pa.Array]() for position in positions}
        for _, labels, ids, kept in iter_conformed_chunks(
            table,
            Schema(()),
            id=id_field,
            targets=targets,
            kept=[promotable_fields[position] for position in positions[len(targets) :]],
            keeps_missing_labels=resolve_missing_labels(metadata, missing_labels),
        ):
            assert ids is not None
            id_chunks.append(ids)
            if targets:
                infer_task(metadata.task, targets, labels)  # Rejects an infinite regression label.
            for position, values in zip(positions, [*labels, *kept], strict=True):
                if matchers and position in label_positions:
                    values = matchers[metadata.label_columns.index(position)].match_labels(values)
                fields[position] = promote_field(fields[position], values, promotable_fields[position].allows_fractions)
                value_chunks[position].append(values)
        all_ids = id_field.concatenate(id_chunks)
        require_unique_ids(id_field.name, all_ids)
        columns = {
            position: fields[position].concatenate(list(map(fields[position].cast_column, chunks)))
            for position, chunks in value_chunks.items()
        }
        return cls(metadata.replace_fields(fields), all_ids, columns, describe_new_classes(matchers))

    def select_rows(self, mask: pa.BooleanArray, local_ids: pa.Array) -> Self:
        """Return the assignment of a shard, which has the rows in `mask` under `local_ids`."""
        columns = {position: values.filter(mask) for position, values in self.columns.items()}
        return replace(self, ids=local_ids, columns=columns)

    def commit_to(self, update: MappedUpdate) -> None:
        update.set_fields(self.metadata.fields)
        update.set_values(self.ids, self.columns)
        labels = [values for position, values in self.columns.items() if position in self.metadata.label_columns]
        update.commit(missing_labels=update.metadata.missing_labels or has_missing_labels(labels))


def _find_assigned_positions(metadata: DatasetMetadata, table: Table, id_name: ColumnName) -> list[int]:
    """Return the positions in `metadata.fields` of the table's columns other than the ids."""
    id_position = table.find_column(id_name, ", which must hold the ids of the rows to update")
    if features := [
        name
        for name in metadata.model.schema.names
        if table.has_column(name) and table.find_column(name) != id_position
    ]:
        alternative = "append the complete rows with replace=True" if metadata.id else "delete the rows and append them"
        raise InputError(
            f"Cannot set the feature {format_names(features)}, because a row's code depends on its features; "
            f"remove it from the table, or {alternative}.",
            path=table.path,
        )
    names = {position: field.name for position, field in enumerate(metadata.fields) if position != ID_COLUMN}
    positions = {table.find_column(name): position for position, name in names.items() if table.has_column(name)}
    known_positions = {id_position, *positions}
    unknown = [name for name in table.data_names if table.find_column(name) not in known_positions]
    if unknown or not positions:
        problem = f"the unknown column {format_names(unknown)}" if unknown else "no column to set"
        feature_names = set(metadata.model.schema.names)
        settable = [name for name in names.values() if name not in feature_names]
        raise InputError(
            f"{table.display_name} has {problem}; the file's label and kept columns are: "
            f"{format_names(settable) or 'none'}.",
            path=table.path,
        )
    return list(positions.values())
