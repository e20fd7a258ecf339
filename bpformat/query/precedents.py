"""Neighbors as DataFrames, with their stored columns, the prediction and the conditions shared with the query."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.row_source import RowReader
from bpformat.core.sizes import compute_batch_rows
from bpformat.query.backend import SearchPlan
from bpformat.query.engine import QueryEngine
from bpformat.query.queries import Queries
from bpformat.query.results import concatenate_targets
from bpformat.query.stored_columns import take_pandas_arrays
from bpformat.search.neighbors import Neighbors
from bpformat.tables.frames import Column, build_frame, unwrap_series
from bpformat.typing import TableLike, ValueArray

if TYPE_CHECKING:
    import pandas as pd

type NeighborColumns = dict[str, np.ndarray]
"""The columns that need no stored value. The column `id` holds row indices."""

_PRECEDENT_BYTES = 32  # The columns row, rank, distance and weight.
_CONDITION_BYTES = 64  # An allowance for the text of one feature's condition.


class PrecedentDetails(NamedTuple):
    """The optional columns for the neighbors of some queries."""

    queries: Queries
    predictions: list[Column]
    """One value per query."""
    with_conditions: bool

    @classmethod
    def create(
        cls, engine: QueryEngine, plan: SearchPlan, queries: Queries, with_prediction: bool, with_conditions: bool
    ) -> "PrecedentDetails":
        if not with_prediction:
            return cls(queries, [], with_conditions)
        columns = _list_prediction_columns(engine.metadata, engine.predict_targets(plan, [queries]))
        return cls(queries, columns, with_conditions)

    def measure_row(self, metadata: DatasetMetadata) -> int:
        """Estimate the bytes that the columns add to each neighbor."""
        prediction_bytes = sum(values.nbytes for _, values in self.predictions) // max(1, len(self.queries))
        return prediction_bytes + self.with_conditions * _CONDITION_BYTES * len(metadata.model.used_features)

    def list_columns(self, row_reader: RowReader, neighbors: NeighborColumns) -> list[Column]:
        query_indices, row_indices = neighbors["row"], neighbors["id"]
        columns: list[Column] = [(name, values[query_indices]) for name, values in self.predictions]
        if self.with_conditions:
            import pandas as pd

            from bpformat.query.decoding import format_code_rules

            rules, metadata = [], row_reader.metadata
            for row_range in split_range(len(row_indices), compute_batch_rows(8 * len(metadata.model.schema.names))):
                queries, codes = self.queries[query_indices[row_range]], row_reader.take_codes(row_indices[row_range])
                rules += format_code_rules(metadata, queries.codes, " and ", queries.feature_matrix, codes)
            columns.append(("shared_conditions", pd.array(rules, "str")))
        return columns


def list_target_prefixes(metadata: DatasetMetadata) -> list[str]:
    """Return the prefix of each target's result columns."""
    return [f"{field.name}_" for field in metadata.targets] if len(metadata.targets) > 1 else [""]


def build_prediction_frame(metadata: DatasetMetadata, predictions: list[ValueArray]) -> "pd.DataFrame":
    return build_frame(_list_prediction_columns(metadata, predictions), len(predictions[0]))


def _list_prediction_columns(metadata: DatasetMetadata, predictions: list[ValueArray]) -> list[Column]:
    """Return a column for each target. Text keeps its type even if every prediction is missing."""
    import pandas as pd

    return [
        (f"{prefix}prediction", unwrap_series(pd.Series(values, dtype="str" if field.type == "text" else None)))
        for prefix, field, values in zip(list_target_prefixes(metadata), metadata.targets, predictions, strict=True)
    ]


def list_neighbors(neighbors: Neighbors, weights: np.ndarray | None, query_offset: int = 0) -> NeighborColumns:
    columns = {
        "row": query_offset + neighbors.queries,
        "rank": neighbors.ranks + 1,
        "id": neighbors.rows,
        "distance": neighbors.distances,
    }
    return columns if weights is None else columns | {"weight": weights}


def find_precedents(
    engine: QueryEngine,
    plan: SearchPlan,
    table: TableLike,
    all_ties: bool,
    with_prediction: bool,
    with_conditions: bool,
) -> "pd.DataFrame":
    batches, query_offset = [], 0
    for queries in engine.iter_queries(plan, table):
        voters, weights = zip(*engine.iter_voters(plan, queries, all_ties), strict=True)
        neighbors = list_neighbors(Neighbors.concatenate(voters), np.concatenate(weights))
        details = PrecedentDetails.create(engine, plan, queries, with_prediction, with_conditions)
        columns = neighbors | dict(details.list_columns(engine.row_reader, neighbors))
        batches.append(list((columns | {"row": neighbors["row"] + query_offset}).values()))
        query_offset += len(queries)
    return _build_precedent_frame(engine.row_reader, dict(zip(columns, concatenate_targets(batches), strict=True)))


def iter_precedents(
    row_reader: RowReader, neighbors: NeighborColumns, details: PrecedentDetails, query_bytes: np.ndarray
) -> Iterator["pd.DataFrame"]:
    """Complete the result of `list_neighbors`, in one or more frames of bounded size.

    `query_bytes` is, for each query, the size of the values that the caller adds to each of its rows.
    """
    extra_bytes = _PRECEDENT_BYTES + details.measure_row(row_reader.metadata) + query_bytes[neighbors["row"]]
    for row_range in row_reader.split_rows(neighbors["id"], extra_bytes):
        chunk = {name: values[row_range] for name, values in neighbors.items()}
        yield _build_precedent_frame(row_reader, chunk | dict(details.list_columns(row_reader, chunk)))


def _build_precedent_frame(row_reader: RowReader, columns: dict[Any, Any]) -> "pd.DataFrame":
    """Replace the row indices in the column `id` with ids, and add the stored columns."""
    metadata, row_indices = row_reader.metadata, columns["id"]
    if not row_reader.ids_are_row_indices:
        [columns["id"]] = take_pandas_arrays(row_reader, [ID_COLUMN], row_indices)
    positions = [*metadata.label_columns, *metadata.kept_columns]
    names = [metadata.fields[position].name for position in positions]
    stored_columns = zip(names, take_pandas_arrays(row_reader, positions, row_indices), strict=True)
    return build_frame([*columns.items(), *stored_columns], len(row_indices))
