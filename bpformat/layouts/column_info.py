"""The `columns` entry of `info`. It needs neither numba nor pandas."""

from typing import Any

import numpy as np

from bpformat.core.statistics import ColumnStatistics, ColumnSummary
from bpformat.errors import parse_as
from bpformat.layouts.column_summaries import list_named_columns, read_feature_records, unpack_columns
from bpformat.typing import ColumnInfo, Record

_MAX_TICK = 2**63 - 1


def describe_columns(description: Record, schema_record: Record) -> list[ColumnInfo]:
    """Describe every source column, or for a file without summaries, every column that it names."""
    with parse_as("schema"):
        features = read_feature_records(schema_record)
        columns = unpack_columns(description, schema_record) or _infer_columns(description, schema_record)
        exact_names = {column.name for column in list_named_columns(description, ())}
        target_types = {field[0]: field[1:] for field in description["targets"]}
        class_counts = dict(zip(target_types, description["class_counts"] or (), strict=False))
        infos = []
        for column in columns:
            is_lossless = column.role != "dropped" and column.name in exact_names
            info = ColumnInfo(name=column.name, dtype=column.dtype, role=column.role, lossless=is_lossless)
            if column.reason:
                info["reason"] = column.reason
            if column.statistics:
                _add_statistics(info, column.statistics, features[column.name] if column.role == "feature" else {})
            if column.role == "target" and column.name in class_counts:
                type_record = target_types[column.name]
                info["class_counts"] = [[_to_json(type_record, value), n] for value, n in class_counts[column.name]]
            infos.append(info)
        return infos


def _infer_columns(description: Record, schema_record: Record) -> list[ColumnSummary]:
    """Order the features and targets as in the training table. The positions of the other columns are unknown."""
    feature_types = ([name, *record["type"]] for name, record in read_feature_records(schema_record).items())
    named_columns = list_named_columns(description, feature_types)
    columns = [column for column in named_columns if column.role == "feature"]
    feature_names = {column.name for column in columns}
    targets = [column for column in named_columns if column.role == "target"]
    positioned_targets = sorted(zip(schema_record["targets"], targets, strict=False), key=lambda pair: pair[0])
    for position, target in positioned_targets:
        columns.insert(position - sum(other < position for other in schema_record["others"]), target)
    others = [column for column in named_columns if column.role in ("id", "kept") and column.name not in feature_names]
    return [*columns, *targets[len(positioned_targets) :], *others]


def _add_statistics(info: ColumnInfo, statistics: ColumnStatistics, feature_record: Record) -> None:
    info["sample_rows"], info["missing_rate"] = statistics.row_count, statistics.missing_rate
    if statistics.category_counts:
        pairs = zip(feature_record["categories"], statistics.category_counts, strict=True)
        info["category_counts"] = [[_to_json(feature_record["type"], value), count] for value, count in pairs if count]
    elif stored := statistics.quantiles:
        quantiles: list[Any] = stored[:: max(1, (len(stored) - 1) // 4)]
        if "knots" in feature_record:
            type_record = feature_record["type"]
            offset = 2**63 if type_record[0] == "uint64" else 0
            ticks = (min(max(int(value), -_MAX_TICK), _MAX_TICK) for value in quantiles)
            quantiles = [_to_json(type_record, tick + offset) for tick in ticks]
        info["quantiles"] = quantiles


def _to_json(type_record: list[Any], value: Any) -> object:
    """Format the ticks of a temporal value as text. Any other record value is returned unchanged."""
    match type_record:
        case ["date", *_]:
            return str(np.datetime64(value, "D"))
        case ["time", *_]:
            return str(np.datetime64(value, "us")).partition("T")[2]
        case ["timestamp", unit, *rest]:
            return str(np.datetime64(value, unit)) + ("Z" if any(rest[:1]) else "")
        case ["duration", unit, *_]:
            return f"{value} {unit}"
    return value
