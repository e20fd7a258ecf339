"""Conversion of a table to the types of an existing dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from bpformat.errors import InputError
from bpformat.tables.arrays import decode_array, is_text
from bpformat.tables.chunks import Chunk
from bpformat.tables.field import Field
from bpformat.tables.inference.lossless import SourceTypes
from bpformat.tables.inference.roles import ColumnReader, ColumnRoles, FeatureChunk
from bpformat.tables.inference.targets import (
    require_no_missing,
    split_target,
)
from bpformat.tables.io.resolve import resolve_table
from bpformat.tables.parsing.cell_parser import CellParser, read_verbatim_text, reject_digit_codes
from bpformat.tables.parsing.options import TEXT_FORMAT, ParseOptions
from bpformat.tables.schema import FeatureIndices, Schema
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, TableLike, TargetLike


def iter_conformed_chunks(
    table: TableLike,
    schema: Schema,
    required_features: FeatureIndices = None,
    *,
    targets: Sequence[Field] = (),
    id: Field | None = None,
    kept: Sequence[Field] = (),
    target: TargetLike | None = None,
    keeps_missing_labels: bool = False,
) -> Iterator[FeatureChunk]:
    """Convert a table to the types of an existing dataset, in one pass.

    `targets`, `id` and `kept` are the dataset's fields. `target` gives other names for the target columns, or the
    labels themselves. Missing ids are rejected. The caller checks for duplicate ids, because it has the
    stored ones.
    """
    table = resolve_table(table)
    target_names, separate_labels = _match_targets(table, targets, target)
    id_fields = [id] if id else []
    role_names = (target_names, [field.name for field in id_fields], [field.name for field in kept], ())
    labels = [field.cast_column(values) for field, values in zip(targets, separate_labels, strict=False)]
    roles = ColumnRoles.from_names(table, role_names, labels, ", which the file stores")
    table = roles.skip_unstorable_records(table)
    feature_names = set(schema.names)
    kept_fields = dict(zip(roles.kept, kept, strict=True))
    roles = replace(
        roles,
        exact_features=[
            position for position, field in kept_fields.items() if field.source_type and field.name in feature_names
        ],
    )
    fields = dict(zip(roles.stored_positions, [*targets[: len(target_names)], *id_fields, *kept], strict=True))
    converter, row_offset = schema.create_converter(table, required_features, roles.non_feature_positions), 0
    source_types = SourceTypes(table, [position for position, field in fields.items() if field.source_type])
    chunks = source_types.table.iter_chunks(sorted({*converter.positions, *fields}) or [0])
    for chunk in roles.convert_chunks(chunks, converter, _create_column_reader(fields, roles)):
        for field, values in () if keeps_missing_labels else zip(targets, chunk.labels, strict=True):
            require_no_missing(field, decode_array(values), row_offset, "label")
        if id and chunk.ids is not None:
            require_no_missing(id, decode_array(chunk.ids), row_offset, "id")
        row_offset += len(chunk.feature_matrix)
        yield chunk


def _match_targets(
    table: Table, stored_fields: Sequence[Field], target: TargetLike | None
) -> tuple[list[ColumnName], list[pa.Array]]:
    """Return the target names in `table`, or the separately passed labels, in the order of `stored_fields`.

    Targets that have a stored name are matched by name, and the others in order.
    """
    stored_names = [field.name for field in stored_fields]
    if target is None:
        return stored_names, []
    column_names, fields, labels = split_target(target, table)
    passed_names = column_names or [field.name for field in fields]
    if len(passed_names) != len(stored_names):
        raise InputError(f"The file has {len(stored_names)} targets, but target= has {len(passed_names)}.")
    indices = {name: index for index, name in enumerate(passed_names)}
    matched_indices = {indices[name] for name in stored_names if name in indices}
    unmatched_indices = (index for index in range(len(passed_names)) if index not in matched_indices)
    order = [indices[name] if name in indices else next(unmatched_indices) for name in stored_names]
    if column_names:
        return [column_names[index] for index in order], []
    return [], [labels[index] for index in order]


def _create_column_reader(fields: dict[int, Field], roles: ColumnRoles) -> ColumnReader:
    """Return a reader that casts each column to its field in `fields`, which is keyed by position."""
    parsers: dict[tuple[int, ParseOptions], CellParser] = {}
    kept_positions = set(roles.kept)

    def read_column(chunk: Chunk, position: int) -> pa.Array:
        field, array = fields[position], chunk.get_column(position)
        if (position in kept_positions or position in roles.id) and field.is_number and is_text(array.type):
            reject_digit_codes(field.name, array)
        if chunk.parse_options and is_text(array.type):
            if (parser := parsers.get(key := (position, chunk.parse_options))) is None:
                parser = parsers[key] = CellParser(field.name, chunk.parse_options, is_lossless=bool(field.source_type))
            if field.type != "text":
                array = parser.parse_as(array, field.arrow_type)
                parser.require_no_rounding()
            elif field.source_type and position in kept_positions:
                array = read_verbatim_text(array, chunk.parse_options)
            else:
                array = parser.parse(array, TEXT_FORMAT)
        return field.cast_column(array)

    return read_column
