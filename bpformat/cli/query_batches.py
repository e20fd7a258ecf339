"""The query rows of `predict` and `neighbors` in batches, and the plan of their search."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from bpformat._utils.progress import track_progress
from bpformat.cli import arguments
from bpformat.core.metadata import ID_COLUMN
from bpformat.core.sizes import measure_values, split_by_bytes
from bpformat.errors import InputError, emit_notice
from bpformat.query.backend import SearchPlan
from bpformat.query.engine import QueryEngine
from bpformat.query.queries import Queries, encode_queries
from bpformat.tables.field import Field
from bpformat.tables.frames import Column
from bpformat.tables.table import Table

type _QueryBatches = Iterator[tuple[Queries, list[Column], np.ndarray]]

_QUERY_BYTES = 1 << 10  # An allowance for the results of one query, so that output and progress appear regularly.


def plan_query(engine: QueryEngine, options: Namespace, is_vote: bool) -> SearchPlan:
    if options.where and not engine.resolve_mask(options.where).any():
        emit_notice(f"No stored row matches --where {' --where '.join(map(repr, options.where))}.")
    return engine.plan(is_vote=is_vote, **select_query_options(engine, options))


def select_query_options(engine: QueryEngine, options: Namespace) -> dict[str, Any]:
    match_on = arguments.expand_columns(options.match_on, [field.name for field in engine.metadata.fields])
    selected = arguments.select_options(options, "k", "metric", "recall", "weights", "where", "before")
    return selected | {"match_on": match_on or None}


def iter_query_batches(engine: QueryEngine, plan: SearchPlan, options: Namespace) -> _QueryBatches:
    """Yield batches of queries, the output columns that identify them, and each row's bytes in those columns."""
    if options.table:
        table = arguments.open_table(options)
        chunks, row_count = _read_table(engine, plan, table, options.carry), table.row_count
    elif options.carry:
        raise InputError("--carry needs a TABLE of query rows.")
    else:
        chunks, row_count = _read_stored_rows(engine, plan), engine.row_reader.row_count
    row_offset = 0
    with track_progress("Searching", row_count) as advance:
        for queries, columns, column_bytes in chunks:
            columns = [("row", row_offset + np.arange(len(queries))), *columns]
            for row_range in split_by_bytes(column_bytes + _QUERY_BYTES):
                yield queries[row_range], slice_columns(columns, row_range), column_bytes[row_range]
                advance(row_range.stop - row_range.start)
            row_offset += len(queries)


def _read_table(engine: QueryEngine, plan: SearchPlan, table: Table, carry: list[str] | None) -> _QueryBatches:
    names, threads = arguments.expand_columns(carry, table.names), engine.row_reader.threads
    for queries, carried in encode_queries(engine.metadata.model, table, plan.query.filter_columns, threads, names):
        columns, carried_bytes = list[Column](), np.zeros(len(queries), np.int64)
        for name, column in zip(names, carried, strict=True):
            field = Field.from_column(name, column)
            values = field.cast_column(column)
            columns.append((name, field.to_pandas_array(values)))
            carried_bytes += measure_values(values)
        yield queries, columns, carried_bytes


def _read_stored_rows(engine: QueryEngine, plan: SearchPlan) -> _QueryBatches:
    row_reader = engine.row_reader
    for queries in engine.iter_stored_queries(plan):
        assert queries.row_indices is not None
        id_bytes = row_reader.measure_rows([ID_COLUMN], queries.row_indices)
        for row_range in split_by_bytes(id_bytes):
            ids = row_reader.take_values(ID_COLUMN, queries.row_indices[row_range])
            yield queries[row_range], [("row_id", engine.metadata.id_field.to_pandas_array(ids))], id_bytes[row_range]


def slice_columns(columns: list[Column], row_range: slice) -> list[Column]:
    return [(name, values[row_range]) for name, values in columns]
