"""Import of another library's model for a table."""

import itertools
from dataclasses import replace
from functools import cache

import pyarrow as pa

from bpformat.core.model import Model
from bpformat.forest.importers.common import ColumnSample, normalize_value
from bpformat.forest.importers.dispatch import import_model
from bpformat.tables.arrays import decode_array
from bpformat.tables.chunks import Chunk
from bpformat.tables.schema import Schema
from bpformat.tables.table import Table
from bpformat.typing import ColumnName


def import_model_for_table(fitted: object, table: Table, excluded_positions: set[int]) -> tuple[Model, Table]:
    """Return the model, and the table to read instead of `table`, which is consumed if it is a stream."""
    original_names = {str(name).replace(" ", "_"): name for name in table.names}  # LightGBM replaces spaces.
    candidate_positions = [position for position in range(len(table.names)) if position not in excluded_positions]

    def resolve_name(name: str) -> ColumnName:
        return name if table.has_column(name) else original_names.get(name, name)

    @cache
    def read_first_chunk() -> Chunk | None:
        nonlocal table
        chunks = table.iter_chunks()
        chunk = next(chunks, None)
        if chunk and not table.is_repeatable:
            table = replace(table, read=lambda _: itertools.chain([chunk], chunks))
        return chunk

    def sample_column(index: int, name: str) -> ColumnSample:
        has_name = table.has_column(resolve_name(name))
        positions = [table.find_column(resolve_name(name))] if has_name else candidate_positions[index : index + 1]
        if not positions or (chunk := read_first_chunk()) is None:
            return ColumnSample()
        array = chunk.get_column(positions[0])
        values = decode_array(array).drop_null().unique().to_pylist()
        return ColumnSample(pa.types.is_dictionary(array.type), frozenset(map(normalize_value, values)) - {""})

    imported = import_model(fitted, sample_column)
    names = imported.forest.column_count if imported.names is None else map(resolve_name, imported.names)
    schema = replace(Schema.from_names(names, imported.categories), matrix_rule=imported.matrix_rule)
    return Model(schema, imported.forest, "imported"), table
