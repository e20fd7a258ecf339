"""Batches of query rows, from a table or from the stored rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bpformat.core.model import Model
from bpformat.core.row_source import RowReader
from bpformat.errors import InputError, emit_notice
from bpformat.query.filter_columns import FilterColumn
from bpformat.tables.arrays import decode_dictionary, is_text, to_arrow
from bpformat.tables.io.in_memory import is_single_row
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.tables.parsing.options import TEXT_FORMAT, ParseOptions
from bpformat.typing import Codes, ColumnLike, ColumnName, TableLike

if TYPE_CHECKING:
    from bpformat.tables.parsing.cell_parser import CellParser


@dataclass(slots=True)
class Queries:
    """The codes of some query rows, and what else is known about them."""

    codes: Codes
    filter_values: Sequence[np.ndarray] = ()
    """The result of `convert_values` for each of the plan's filter columns."""
    feature_matrix: np.ndarray | None = None
    """None unless the queries come from a table."""
    row_indices: np.ndarray | None = None
    """None unless the queries are stored rows."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, selection: slice | np.ndarray) -> "Queries":
        return Queries(
            self.codes[selection],
            [values[selection] for values in self.filter_values],
            None if self.feature_matrix is None else self.feature_matrix[selection],
            None if self.row_indices is None else self.row_indices[selection],
        )


type QueriesLike = Queries | Codes
"""Codes suffice for a plan without filter columns."""


def to_queries(queries: QueriesLike) -> Queries:
    return queries if isinstance(queries, Queries) else Queries(queries)


def take_stored_queries(row_reader: RowReader, columns: Sequence[FilterColumn], row_indices: np.ndarray) -> Queries:
    values = [column.convert_values(row_reader.take_values(column.position, row_indices)) for column in columns]
    return Queries(row_reader.take_codes(row_indices), values, row_indices=row_indices)


def attach_values(codes: Codes, columns: Sequence[FilterColumn], values: Sequence[ColumnLike | object]) -> Queries:
    """Combine codes with, for each filter column, one value per code or one for all."""
    filter_values = []
    for column, item in zip(columns, values, strict=True):
        is_scalar = isinstance(item, str | bytes) or not hasattr(item, "__len__")
        records = column.convert_values(to_arrow([item] if is_scalar else item))  # type: ignore[arg-type]
        if not is_scalar and len(records) != len(codes):
            raise InputError(
                f"Expected {len(codes)} values of {column.field.name!r}, one per code, got {len(records)}."
            )
        filter_values.append(np.broadcast_to(records, len(codes)))
    return Queries(codes, filter_values)


def encode_queries(
    model: Model,
    table: TableLike,
    columns: Sequence[FilterColumn],
    threads: int | None,
    carried_names: Sequence[ColumnName] = (),
) -> Iterator[tuple[Queries, list[pa.Array]]]:
    """Yield a table in one or more chunks, each with its unconverted columns `carried_names`."""
    chunks: Iterator[tuple[np.ndarray, list[np.ndarray], list[pa.Array]]]
    if columns or carried_names:
        chunks = _read_chunks(model, table, columns, carried_names)
    else:
        chunks = ((matrix, [], []) for matrix in model.schema.iter_matrices(table, model.used_features))
    row_count = missing_count = 0
    for matrix, filter_values, carried in chunks:
        row_count += len(matrix)
        missing_count += _count_empty_rows(matrix, model.used_features)
        yield Queries(model.encode_matrix(matrix, threads), filter_values, matrix), carried
    _emit_empty_rows_notice(missing_count, row_count)
    if not row_count:
        values = [column.convert_values(pa.nulls(0)) for column in columns]
        yield Queries(model.empty_codes, values), [pa.nulls(0) for _ in carried_names]


def report_empty_rows(matrix: np.ndarray, features: np.ndarray) -> None:
    """Emit a notice if some rows have none of `features`."""
    if len(matrix) > 1 or not len(features) or math.isnan(matrix.item(features.item(0))):  # This is faster for one row.
        _emit_empty_rows_notice(_count_empty_rows(matrix, features), len(matrix))


def _read_chunks(
    model: Model, source: TableLike, columns: Sequence[FilterColumn], carried_names: Sequence[ColumnName]
) -> Iterator[tuple[np.ndarray, list[np.ndarray], list[pa.Array]]]:
    """Yield each chunk's feature matrix, filter values and carried columns."""
    readers, names = [_FilterReader(model, column) for column in columns], [column.field.name for column in columns]
    if isinstance(source, dict) and not carried_names and source.keys() >= set(names) and is_single_row(source):
        # Converting only the filter columns to Arrow makes a single query several times faster.
        [matrix] = model.schema.iter_matrices(source, model.used_features)
        yield (
            matrix,
            [reader.read_values(to_arrow([source[name]])) for reader, name in zip(readers, names, strict=True)],
            [],
        )
        return
    with open_resolved_table(source) as table:
        carried_positions = list(map(table.find_column, carried_names))
        filter_positions = [table.find_column(name, ", which match_on or before needs") for name in names]
        converter = model.schema.create_converter(table, model.used_features)
        for chunk in table.iter_chunks(sorted({*converter.positions, *carried_positions, *filter_positions})):
            pairs = zip(readers, filter_positions, strict=True)
            filter_values = [
                reader.read_values(chunk.get_column(position), chunk.parse_options) for reader, position in pairs
            ]
            yield converter.convert(chunk), filter_values, list(map(chunk.get_column, carried_positions))
    converter.report_unseen_categories()


class _FilterReader:
    """Reads a filter column of a table. Text is parsed with the table's options, consistently in all its chunks."""

    def __init__(self, model: Model, column: FilterColumn) -> None:
        self._model, self._column = model, column
        self._parser: CellParser | None = None

    def read_values(self, column: pa.Array, options: ParseOptions | None = None) -> np.ndarray:
        array, field = decode_dictionary(column), self._column.field
        if is_text(array.type) and field.type != "text":
            array = self._get_parser(options).parse_as(array, field.arrow_type)
        elif is_text(array.type) and options and not self._column.is_verbatim:
            array = self._get_parser(options).parse(array, TEXT_FORMAT)
        return self._column.convert_values(array)

    def _get_parser(self, options: ParseOptions | None) -> "CellParser":
        from bpformat.tables.parsing.cell_parser import CellParser

        if self._parser is None:
            name = self._column.field.name
            formats = (feature.text_format for feature in self._model.schema.features if feature.name == name)
            self._parser = CellParser(name, options, training_format=next(formats, ""))
        return self._parser


def _count_empty_rows(matrix: np.ndarray, features: np.ndarray) -> int:
    """Count the rows in which all `features` are missing. One column rules out most rows."""
    if not len(features) or not np.count_nonzero(is_missing := np.isnan(matrix[:, features[0]])):
        return 0
    return int(np.isnan(matrix[is_missing][:, features]).all(axis=1).sum())


def _emit_empty_rows_notice(empty_count: int, row_count: int) -> None:
    if empty_count:
        emit_notice(
            f"In {empty_count} of {row_count} query rows, every feature that the forest tests is missing, "
            "so their results are arbitrary."
        )
