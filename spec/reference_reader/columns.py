"""columns.md: the column summaries and the class counts."""

import math
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

from .errors import check_rule
from .schema import Schema
from .values import Value, is_missing, is_unique

MAX_QUANTILES = 513


class Column(NamedTuple):
    name: str | int
    role: str
    missing: int | None = None
    values: list[float] | None = None
    """The quantiles, or the count of each category."""


def read_columns(description: SimpleNamespace, schema: Schema) -> list[Column]:
    if (record := description.columns) is None:
        return []
    named = [Column(name, "feature") for name in schema.names]
    named += [Column(field.name, "target") for field in description.targets]
    named += [Column(description.id.name, "id")] if description.id else []
    named += [Column(field.name, "kept") for field in description.kept]
    columns, indices = [], []
    check_rule(len(record["order"]) > 0, "order must not be empty")
    check_rule(isinstance(record.get("partial", False), bool), "partial must be a boolean")
    for entry in record["order"]:
        if isinstance(entry, list):
            name, _type, _reason = entry
            columns.append(Column(name, "dropped"))
            continue
        index = (indices[-1] if indices else -1) + 1 + entry
        check_rule(0 <= index < len(named), f"there is no named column {index}")
        column, statistics = named[index], record["statistics"][len(indices)]
        if statistics is not None:
            categories = schema.kinds[index].categories if column.role == "feature" else None
            column = column._replace(**read_statistics(*statistics, record["sample"], len(categories or ())))
        columns.append(column)
        indices.append(index)
    check_rule(is_unique(indices), "a named column occurs twice")
    check_rule(len(indices) == len(record["statistics"]), "statistics must have one entry per named column of order")
    return columns


def read_statistics(missing: int, values: str | list[int], sample: int, category_count: int) -> dict[str, object]:
    if isinstance(values, str):
        counts, numbers = [missing], []
        for value, _, copies in (run.partition("*") for run in values.split()):
            check_rule(1 <= int(copies or 1) <= MAX_QUANTILES - len(numbers), "a run is empty or too long")
            numbers += [float(value)] * int(copies or 1)
        is_valid = len(numbers) != 1 and all(map(math.isfinite, numbers)) and numbers == sorted(numbers)
        check_rule(is_valid, "quantiles must be at least 2 finite, sorted numbers")
    else:
        counts, numbers = [missing, *values], values
        check_rule(len(values) == category_count, "there must be one count per category")
    check_rule(min(counts) >= 0 and max(1, sum(counts)) <= sample, "counts must be >= 0 and sum to at most sample")
    return {"missing": missing, "values": numbers}


def validate_class_counts(description: SimpleNamespace, label_rows: list[list[Value]]) -> None:
    if description.class_counts is None:
        return
    check_rule(description.task == "classification", "class_counts needs classification")
    counters = [Counter(labels[index] for labels in label_rows) for index in range(len(description.targets))]
    expected = [
        sorted([label, count] for label, count in counter.items() if not is_missing(label)) for counter in counters
    ]
    check_rule(description.class_counts == expected, "class_counts must match the labels")
