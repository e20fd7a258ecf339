"""Serialization of column summaries to the description's `columns` key. It needs no heavy imports."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from bpformat._utils.validation import is_integer_in_range
from bpformat.core.statistics import (
    MAX_QUANTILES,
    ColumnStatistics,
    ColumnSummary,
    QuantileRuns,
    format_dtype,
    mark_partial,
)
from bpformat.errors import check_integrity, parse_as
from bpformat.typing import ColumnName, ColumnRole, Record

_CACHED_COLUMNS = 1024  # Every update of a file reads and writes the same quantiles.


def read_feature_records(schema_record: Record) -> dict[ColumnName, Record]:
    """Return the record of each feature by name. Unlike `Schema.from_record`, this does not load pyarrow."""
    records = [schema_record["kinds"][index] for index in schema_record["columns"]]
    if (names := schema_record.get("names")) is None:
        other_positions = {*schema_record["targets"], *schema_record["others"]}
        names = [index for index in range(len(records) + len(other_positions)) if index not in other_positions]
    check_integrity(all(type(name) in (str, int) for name in names), "a feature's name must be text or an integer")
    return dict(zip(names, records, strict=True))


def list_named_columns(description: Record, feature_types: Iterable[Sequence[Any]]) -> list[ColumnSummary]:
    """List the columns that the schema and the description name. `feature_types` has a field record per feature."""
    fields_by_role: dict[ColumnRole, Iterable[Sequence[Any]]] = {
        "feature": feature_types,
        "target": description["targets"],
        "id": [description["id"]] if description["id"] else [],
        "kept": description["kept"],
    }
    return [
        ColumnSummary(field[0], role, format_dtype(field[1:]))
        for role, fields in fields_by_role.items()
        for field in fields
    ]


def pack_columns(columns: Sequence[ColumnSummary], named_columns: Sequence[ColumnSummary]) -> Record:
    """Serialize `columns`. A reference to one of `named_columns` is a delta, which compresses well."""
    indices = {(column.role, column.name): index for index, column in enumerate(named_columns)}
    order: list[object] = []
    statistics, next_index = [], 0
    for column in columns:
        if (index := indices.get((column.role, column.name))) is None:
            order.append([column.name, column.dtype, column.reason or "not stored"])
        else:
            order.append(index - next_index)
            statistics.append(column.statistics)
            next_index = index + 1
    row_count = max((item.row_count for item in statistics if item), default=0)
    record = {"order": order, "sample": row_count, "statistics": list(map(pack_statistics, statistics))}
    return record | {"partial": True} if any(item and item.is_partial for item in statistics) else record


def pack_statistics(statistics: ColumnStatistics | None) -> list[object] | None:
    if statistics is None:
        return None
    if statistics.category_counts:
        return [statistics.missing_count, list(statistics.category_counts)]
    return [statistics.missing_count, _format_quantiles(statistics.quantile_runs)]


def unpack_columns(description: Record, schema_record: Record) -> tuple[ColumnSummary, ...]:
    """Invert `pack_columns`. A file without the key has no summaries."""
    if (record := description["columns"]) is None:
        return ()
    with parse_as("column summaries"):
        features = read_feature_records(schema_record)
        named_columns = list_named_columns(description, ([name, *item["type"]] for name, item in features.items()))
        order = record["order"]
        check_integrity(isinstance(order, list) and order, "the column order must be a non-empty list")
        indices = [stop - 1 for stop in itertools.accumulate(entry + 1 for entry in order if type(entry) is int)]
        check_integrity(
            len(set(indices)) == len(indices) and all(0 <= index < len(named_columns) for index in indices),
            "a column summary's index is repeated or out of range",
        )
        stored_columns, is_partial = [], record.get("partial", False)
        check_integrity(type(is_partial) is bool, "'partial' must be a boolean")
        for index, item in zip(indices, record["statistics"], strict=True):
            column = named_columns[index]
            if item is not None:
                categories = features[column.name].get("categories") if column.role == "feature" else None
                column = replace(column, statistics=_unpack_statistics(item, record["sample"], len(categories or ())))
            stored_columns.append(column)
        remaining = iter(mark_partial(stored_columns) if is_partial else stored_columns)
        return tuple(next(remaining) if type(entry) is int else _unpack_dropped_column(entry) for entry in order)


def _unpack_dropped_column(entry: Any) -> ColumnSummary:
    name, dtype, reason = entry
    is_valid = isinstance(entry, list) and type(name) in (str, int) and type(dtype) is type(reason) is str
    check_integrity(is_valid, "a dropped column must be [name, dtype, reason]")
    return ColumnSummary(name, "dropped", dtype, reason)


def _unpack_statistics(item: Any, row_count: int, category_count: int) -> ColumnStatistics:
    missing_count, values = item
    counts = [missing_count, *(() if isinstance(values, str) else values)]
    check_integrity(
        all(map(is_integer_in_range, counts)) and is_integer_in_range(row_count, max(1, sum(counts))),
        "a column's counts must be integers >= 0 that sum to at most the sample size",
    )
    if not isinstance(values, str):
        check_integrity(len(values) == category_count, "a column must have one count per category")
        return ColumnStatistics(row_count, missing_count, category_counts=tuple(values))
    return ColumnStatistics(row_count, missing_count, _parse_quantiles(values))


@lru_cache(_CACHED_COLUMNS)
def _parse_quantiles(text: str) -> QuantileRuns:
    runs = tuple((float(value), int(count or 1)) for value, _, count in (run.partition("*") for run in text.split()))
    values, counts = [value for value, _ in runs], [count for _, count in runs]
    check_integrity(
        not runs or (min(counts) >= 1 and 2 <= sum(counts) <= MAX_QUANTILES),
        f"a column must have 2 to {MAX_QUANTILES} quantiles",
    )
    check_integrity(
        all(map(math.isfinite, values)) and values == sorted(values), "a column's quantiles must be finite and sorted"
    )
    return runs


@lru_cache(_CACHED_COLUMNS)
def _format_quantiles(runs: QuantileRuns) -> str:
    return " ".join(_format_number(value) + (f"*{count}" if count > 1 else "") for value, count in runs)


def _format_number(value: float) -> str:
    scientific = np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    return min(repr(value).removesuffix(".0"), scientific, key=len)
