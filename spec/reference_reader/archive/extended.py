"""archive.md, section 7: the chunks of an extended dataset."""

import math
from collections.abc import Iterator
from types import SimpleNamespace

from ..container import Container
from ..dataset import Model, Row
from ..errors import check_rule
from ..schema import ColumnKind
from ..values import NUMERIC_TYPES, Field, Value, convert_value, is_unique
from .codes import CodeReader
from .columns import list_consecutive_ids
from .values import decode_values


def is_extended(description: SimpleNamespace) -> bool:
    fields = [*filter(None, [description.id]), *description.targets, *description.kept]
    return description.missing_labels or any(field.source_type for field in fields)


def read_extended_rows(container: Container, description: SimpleNamespace, model: Model) -> Iterator[Row]:
    chunks, fields = container.manifest["chunks"], [*description.targets, *description.kept]
    column_count, code_bits = max(1 + len(fields), description.features), description.trees * description.depth
    max_rows, target_count = max(1, min(2**17, 2**24 // column_count, 2**28 // code_bits)), len(description.targets)
    check_rule(is_unique([chunk["values"] for chunk in chunks]), "chunks must not share a values section")
    for chunk in chunks:
        check_rule(set(chunk) - {"codes"} == {"rows", "ids", "values"}, f"a chunk has unexpected keys: {set(chunk)}")
        row_count = chunk["rows"]
        check_rule(1 <= row_count <= max_rows, f"a chunk must have 1 to {max_rows} rows, got {row_count}")
        if isinstance(chunk["ids"], int):
            ids = list_consecutive_ids(description, chunk["ids"], row_count)
        else:
            id_field = description.id or Field("id", "int64")
            [ids] = read_fields(container.read_section(chunk["ids"]), [id_field], row_count)
        columns = read_fields(container.read_section(chunk["values"]), fields, row_count)
        if "codes" in chunk:
            codes = CodeReader(model.forest).read_chunk(container.read_section(chunk["codes"]), [0] * row_count)
        else:
            exact_features = list(zip(fields, columns, strict=True))[len(fields) - description.lossless :]
            codes = compute_codes(model, exact_features, row_count)
        for row, code in enumerate(codes):
            cells = [column[row] for column in columns]
            yield Row(code, ids[row], cells[:target_count], cells[target_count:])


def read_fields(data: bytes, fields: list[Field], row_count: int) -> list[list[Value]]:
    return [
        [convert_value(value, field.type, bool(field.source_type)) for value in column]
        for field, column in zip(fields, decode_values(fields, data, row_count), strict=True)
    ]


def compute_codes(model: Model, exact_features: list[tuple[Field, list[Value]]], row_count: int) -> list[str]:
    columns_by_name = {str(field.name): (field, column) for field, column in exact_features}
    rows = [[0.0] * len(model.schema.kinds) for _ in range(row_count)]
    for index in model.find_used_columns():
        name, kind = model.schema.names[index], model.schema.kinds[index]
        check_rule(name in columns_by_name, f"a chunk without codes must have the exact feature {name!r}")
        for features, value in zip(rows, encode_column(kind, *columns_by_name[name]), strict=True):
            features[index] = value
    return list(map(model.encode_features, rows))


def encode_column(kind: ColumnKind, field: Field, column: list[Value]) -> list[float]:
    if kind.categories is None and kind.bin_edges is None:
        is_valid = field.type in (*NUMERIC_TYPES, "bool")
    else:
        is_valid = (field.type, field.unit, field.zone) == (kind.type, kind.field.unit, kind.field.zone)
    check_rule(is_valid, f"the codes cannot be computed from {field.name!r}, which has the type {field.type}")
    if kind.categories is None:
        return list(map(kind.encode_cell, column))
    indices = {repr(category): index for index, category in enumerate(kind.categories)}  # 0.0 differs from -0.0.
    return [indices.get(repr(cell), math.nan) for cell in column]
