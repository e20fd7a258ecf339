"""Promotion of a stored column's type to fit appended values: larger integers, fractions and new categories."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError, emit_notice
from bpformat.tables.arrays import decode_array, decode_dictionary, get_values, is_text, to_arrow
from bpformat.tables.field import MAX_DECLARED_CATEGORIES, Field, to_record_values
from bpformat.tables.source_types import get_value_type
from bpformat.typing import ColumnLike

_INTEGER_PROMOTIONS = ("uint16", "uint32", "int16", "int32", "int64", "uint64")


@dataclass(frozen=True)
class PromotableField(Field):
    """A field that reads numbers in their incoming type, so that `promote_field` can choose the stored type."""

    allows_fractions: bool = False
    """False for classes and ids, where 2.5 among 1, 2 and 3 is probably a mistake."""

    def cast_column(self, column: ColumnLike) -> pa.Array:
        array = decode_dictionary(to_arrow(column))
        is_fixed = self.type.startswith("float") and not self.allows_fractions
        if not self.is_number or is_fixed or get_value_type(self.source_arrow_type) != self.arrow_type:
            return super().cast_column(array)
        if self.source_type and self.allows_fractions and pa.types.is_floating(array.type):
            return array if array.type == self.arrow_type else array.cast(pa.float64())  # NaN stays distinct from null.
        array = decode_array(array)
        if is_text(array.type):
            from bpformat.tables.parsing.cell_parser import CellParser

            array = CellParser(self.name).parse_as(array, self.arrow_type)
        if pa.types.is_integer(array.type):
            return array
        is_float = self.allows_fractions and not pa.types.is_boolean(array.type)
        return Field(self.name, "float64" if is_float else "int64").cast_column(array)


def make_promotable_fields(metadata: DatasetMetadata) -> list[PromotableField]:
    """Return a promotable counterpart of each of `metadata.fields`."""
    allows_fractions = [False, *[metadata.task == "regression"] * len(metadata.targets), *[True] * len(metadata.kept)]
    return [
        PromotableField(
            field.name, field.type, field.unit, field.zone, source_type=field.source_type, allows_fractions=is_allowed
        )
        for field, is_allowed in zip(metadata.fields, allows_fractions, strict=True)
    ]


def promote_field(field: Field, values: pa.Array, allows_fractions: bool) -> Field:
    """Return the narrowest field that represents both the values of `field` and `values` exactly."""
    if field.is_number and values.type != field.arrow_type:
        candidates = [field.type, *_INTEGER_PROMOTIONS, *["float64"] * allows_fractions]
        non_null = decode_array(values).drop_null()
        promoted_type = next(
            (name for name in candidates if np.can_cast(field.type, name) and _is_exact_cast(non_null, name)), None
        )
        if promoted_type is None:
            raise InputError(
                f"Column {field.name!r} has type {field.type}, and no wider type also represents values from "
                f"{get_values(non_null).min()} to {get_values(non_null).max()} exactly; correct them."
            )
        categories = Field(field.name, promoted_type).cast_column(field.from_record_values(field.categories))
        source_type = field.source_type if promoted_type == field.type else field.source_type and promoted_type
        field = replace(
            field, type=promoted_type, categories=tuple(to_record_values(categories)), source_type=source_type
        )
    return _add_categories(field, values) if field.is_categorical else field


def require_exact_as_floats(old_field: Field, new_field: Field, chunks: Iterable[pa.Array]) -> None:
    """Raise `InputError` if promoting a column to `new_field` would change a value in its `chunks`."""
    if old_field.type in ("int64", "uint64") and new_field.type == "float64":
        extremes = (value for chunk in chunks for value in pc.min_max(decode_array(chunk)).as_py().values())
        if any(abs(value or 0) > 1 << 53 for value in extremes):
            raise InputError(
                f"Column {old_field.name!r} has integers beyond 2**53, which would change if it were promoted to "
                "float64; round the new values."
            )


def _is_exact_cast(values: pa.Array, type_name: str) -> bool:
    try:
        return values.cast(type_name).cast(values.type).equals(values)
    except pa.ArrowInvalid:
        return False


def _add_categories(field: Field, values: pa.Array) -> Field:
    is_ordered = field.dtype_kind == "ordered"
    if not field.categories and not is_ordered:  # The categories were too many to declare.
        return field
    incoming = to_record_values(field.cast_column(values).drop_null().unique())
    categories = tuple(dict.fromkeys([*field.categories, *incoming]))
    if is_ordered and (added := categories[len(field.categories) :]):
        emit_notice(f"Column {field.name!r} is ordered; its new categories, such as {added[0]!r}, sort last.")
    if len(categories) > MAX_DECLARED_CATEGORIES and not is_ordered:
        return field
    return replace(field, categories=categories)
