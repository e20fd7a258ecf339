"""Complete columns in memory, with inferred types."""

from collections.abc import Sequence

import pyarrow as pa

from bpformat._utils.validation import to_list
from bpformat.tables.field import Field
from bpformat.tables.inference.column_types import infer_types
from bpformat.tables.io.resolve import resolve_table
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, TableLike


def read_typed_columns(
    table: TableLike, columns: Sequence[ColumnName] | None = None, *, exact: Sequence[ColumnName] = ()
) -> tuple[list[Field], list[pa.Array]]:
    """Read `columns` into memory. Text cells are parsed like features or, in the `exact` columns, like labels."""
    table = resolve_table(table)
    positions = [table.find_column(name) for name in (table.data_names if columns is None else to_list(columns))]
    return read_columns_at(table, positions, [table.find_column(name) for name in to_list(exact)])


def read_columns_at(
    table: Table, positions: Sequence[int], exact_positions: Sequence[int] = ()
) -> tuple[list[Field], list[pa.Array]]:
    """Read the columns at `positions` into memory."""
    with infer_types(table, positions, exact_positions=exact_positions) as typed_table:
        chunks = [
            [typed_table.read_column(chunk, position) for position in positions]
            for chunk in typed_table.iter_chunks(positions)
        ]
        fields = [typed_table.get_field(position) for position in positions]
        return fields, [pa.concat_arrays(arrays) for arrays in zip(*chunks, strict=True)]
