"""Conditions on stored columns: text such as `year>=2020` or `city=Oslo,Bergen`, and Arrow expressions."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.core.metadata import ID_COLUMN
from bpformat.core.row_source import RowReader
from bpformat.core.statistics import format_dtype
from bpformat.errors import InputError
from bpformat.query.filter_columns import find_stored_column
from bpformat.tables.arrays import decode_array, decode_dictionary, get_null_mask, get_values, to_arrow
from bpformat.tables.field import Field
from bpformat.typing import Condition

_OPERATOR_PATTERN = "==?|!=|<>|<=|>=|<|>"
_ALTERNATIVE_PATTERN = re.compile(r"""(?:^|,)(\s*"[^"]*"\s*(?=,|$)|\s*'[^']*'\s*(?=,|$)|[^,]*)""")
_ORDER_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


def evaluate_condition(row_reader: RowReader, condition: Condition) -> np.ndarray:
    """Return the mask of the rows that satisfy a condition. A comparison with a missing value is false."""
    if isinstance(condition, str):
        return _evaluate_text(row_reader, condition)
    return _evaluate_expression(row_reader, condition)


def _evaluate_expression(row_reader: RowReader, expression: pc.Expression) -> np.ndarray:
    import pyarrow.dataset as ds

    # Arrow does not list the columns of an expression. A name that only occurs in its text is read needlessly.
    fields, text = row_reader.metadata.fields, str(expression)
    positions = {str(field.name): position for position, field in enumerate(fields) if str(field.name) in text}
    positions = positions or {str(fields[ID_COLUMN].name): ID_COLUMN}

    def evaluate_chunk(chunks: tuple[pa.Array, ...]) -> np.ndarray:
        pairs = zip(positions.items(), chunks, strict=True)
        table = pa.table(
            {name: fields[position].to_source(decode_dictionary(chunk)) for (name, position), chunk in pairs}
        )
        try:
            mask = to_arrow(ds.dataset(table).to_table(columns={"mask": expression})["mask"])
        except pa.ArrowException as error:
            names = ", ".join(str(field.name) for field in fields[:20])
            raise InputError(
                f"where cannot evaluate {text:.80} on the exactly stored columns {names}: "
                f"{str(error).splitlines()[0]:.200}"
            ) from None
        if mask.type != pa.bool_():
            raise InputError(f"where must be a boolean expression, got {text:.80} of type {mask.type}.")
        return get_values(mask) & ~get_null_mask(mask)

    columns = (_iter_chunks(row_reader, position) for position in positions.values())
    return np.concatenate(list(map(evaluate_chunk, zip(*columns, strict=True))))


def _iter_chunks(row_reader: RowReader, position: int) -> Iterator[pa.Array]:
    """Begin with an empty chunk, which validates a condition even if there are no rows."""
    return chain([row_reader.metadata.fields[position].concatenate([])], row_reader.iter_column_chunks(position))


def _evaluate_text(row_reader: RowReader, condition: str) -> np.ndarray:
    metadata = row_reader.metadata
    names = [str(field.name) for field in metadata.fields]
    known_names = sorted({*names, *map(str, metadata.model.schema.names)}, key=len, reverse=True)
    name_pattern = "|".join(re.escape(name) for name in known_names if name in condition) or "(?!)"
    if not (match := re.fullmatch(rf"({name_pattern})\s*({_OPERATOR_PATTERN})\s*(.*)", condition.strip())):
        raise InputError(
            f"A condition must be COLUMN=VALUE (or !=, <, <=, >, >=) on one of {', '.join(names)}, got {condition!r}."
        )
    name, symbol, literal = match.groups()
    if re.search(rf"(\s(?i:and|or)\s|[&|,])\s*({name_pattern})\s*({_OPERATOR_PATTERN})", literal):
        raise InputError(
            f"A condition must have one comparison, got {condition!r}; pass several conditions, which must all hold, "
            "or list alternatives as COLUMN=A,B."
        )
    field = metadata.fields[position := find_stored_column(metadata, name, "where")]
    compare = _compare_order if symbol in _ORDER_OPERATORS else _compare_equality

    def evaluate_chunk(chunk: pa.Array) -> np.ndarray:
        if isinstance(chunk, pa.DictionaryArray):
            return evaluate_chunk(chunk.dictionary)[get_values(chunk.indices)]
        values = field.concatenate([decode_array(chunk)])
        mask = ~get_null_mask(values)
        mask[mask.copy()] = compare(field, values.drop_null(), symbol, literal)
        return mask

    return np.concatenate(list(map(evaluate_chunk, _iter_chunks(row_reader, position))))


def _compare_equality(field: Field, values: pa.Array, symbol: str, literal: str) -> np.ndarray:
    items = _ALTERNATIVE_PATTERN.findall(literal)
    verbatim = [literal, *items] if field.type == "text" else []  # Stored text may contain commas, spaces or quotes.
    expected = field.to_numpy(_parse_literals(field, [*verbatim, *map(_unquote_literal, items)]))
    import pandas as pd

    return pd.Index(field.to_numpy(values)).isin(pd.Index(expected)) == symbol.startswith("=")


def _compare_order(field: Field, values: pa.Array, symbol: str, literal: str) -> np.ndarray:
    compare, literal = _ORDER_OPERATORS[symbol], _unquote_literal(literal)
    if pa.types.is_decimal(field.source_arrow_type):  # The bound need not have the column's scale.
        field = Field(field.name, "float64")
        values = field.cast_column(values)
    if field.dtype_kind == "ordered":
        categories = field.from_record_values(field.categories)
        if (rank := categories.index(_parse_literals(field, [literal])[0]).as_py()) < 0:
            raise InputError(f"Column {field.name!r} is ordered, and {literal!r} is not one of its categories.")
        return compare(field.to_pandas(values).cat.codes.to_numpy(), rank)
    if not pa.types.is_integer(field.arrow_type):
        return compare(field.to_numpy(values), field.to_numpy(_parse_literals(field, [literal]))[0])
    # The bound may have a fraction, or lie outside the range of the column's type.
    is_integer = re.fullmatch(r"-?[0-9]+", literal)
    bound = int(literal) if is_integer else _parse_literals(Field(field.name, "float64"), [literal])[0].as_py()
    return compare(field.to_numpy(values), bound)


def _unquote_literal(literal: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", literal.strip())


def _parse_literals(field: Field, literals: list[str]) -> pa.Array:
    """Convert text to the type of `field`. A time without an offset is in the field's time zone."""
    with suppress(InputError):
        return field.cast_column(pa.array(literals))
    if field.zone:
        with suppress(InputError, pa.ArrowInvalid):
            local_times = Field(field.name, field.type, field.unit).cast_column(pa.array(literals))
            return pc.assume_timezone(local_times, timezone=field.zone)  # type: ignore[call-overload]
    raise InputError(
        f"A condition on column {field.name!r} needs a value of type {format_dtype(field.to_record()[1:4])}, "
        f"got {','.join(literals)!r}."
    )
