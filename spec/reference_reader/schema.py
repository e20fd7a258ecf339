"""schema.md: the conversion of a row's cells to feature values."""

import math
import re
import unicodedata
from typing import Any

from .errors import check_rule
from .values import (
    NUMERIC_TYPES,
    TEMPORAL_TYPES,
    Value,
    get_type_range,
    is_missing,
    is_strictly_increasing,
    is_unique,
    read_field,
)

NUMERAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def normalize_text(text: str) -> str | float:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if len(text) <= 15 and NUMERAL.fullmatch(text):
        return float(text)
    return {"true": 1.0, "false": 0.0}.get(text.lower(), text)


class ColumnKind:
    """One item of the schema's `kinds`."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.field = read_field(["", *record["type"]])
        self.type = self.field.type
        self.categories, self.bin_edges = record.get("categories"), record.get("knots")
        if self.categories is not None:
            check_rule(self.bin_edges is None, "a column must not have both categories and bin edges")
            check_rule(is_unique(self.categories), "categories must be distinct")
        elif self.bin_edges is not None:
            check_rule(self.type in (*TEMPORAL_TYPES, "int64", "uint64"), f"type {self.type} cannot have bin edges")
            check_rule(is_strictly_increasing(self.bin_edges), "bin edges must be strictly increasing")
        else:
            check_rule(self.type in (*NUMERIC_TYPES, "bool"), f"type {self.type} needs categories or bin edges")

    def encode_cell(self, cell: Value) -> float:
        if is_missing(cell):
            return math.nan
        if self.categories is not None:
            matches = [index for index, category in enumerate(self.categories) if category == cell]
            if not matches and self.type == "text":
                normalized = map(normalize_text, self.categories)
                matches = [index for index, category in enumerate(normalized) if category == normalize_text(cell)]
            return matches[0] if len(matches) == 1 else math.nan
        if self.bin_edges is not None:
            ticks = self.compute_ticks(cell)
            return sum(edge < ticks for edge in self.bin_edges)
        return float(cell)

    def compute_ticks(self, cell: float) -> int:
        if self.type in TEMPORAL_TYPES:
            return math.floor(cell)
        type_range = get_type_range(self.type)
        return math.ceil(max(type_range[0], min(cell, type_range[-1]))) - 2**63 * (self.type == "uint64")


class Schema:
    def __init__(self, record: dict[str, Any]) -> None:
        kinds = dict(enumerate(map(ColumnKind, record["kinds"])))  # Unlike a list, a dict rejects negative indices.
        self.kinds = [kinds[index] for index in record["columns"]]
        self.matrix_rule = record.get("matrix_rule", "")  # Rows are passed as cells, so the rule is only validated.
        check_rule(self.matrix_rule in ("", "absent_as_missing", "integers_as_float32"), "matrix_rule must be known")
        non_feature_positions = record["targets"] + record["others"]
        width = len(self.kinds) + len(non_feature_positions)
        positions = [position for position in range(width) if position not in non_feature_positions]
        check_rule(len(positions) == len(self.kinds), f"positions must be distinct and less than the width, {width}")
        self.names = [str(name) for name in (positions if record["names"] is None else record["names"])]
        check_rule(len(self.names) == len(self.kinds) and is_unique(self.names), "each column must have a unique name")

    def encode_row(self, row: dict[str | int, Value], required_columns: set[int]) -> list[float]:
        """Return the feature values of `row`. Columns that are not in `required_columns` may be absent."""
        cells = {str(name): cell for name, cell in row.items()}
        return [
            kind.encode_cell(cells[name] if index in required_columns else cells.get(name))
            for index, (name, kind) in enumerate(zip(self.names, self.kinds, strict=True))
        ]
