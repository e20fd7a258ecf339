"""Conversion between Arrow arrays and the cells of the expected JSON, in which temporal values are integer ticks."""

import pyarrow as pa

_ARROW_ALIASES = {"text": "large_string", "date": "date32", "time": "time64[us]"}


def to_arrow_type(type_name, unit="", zone=None):
    if type_name == "timestamp":
        return pa.timestamp(unit, zone)
    return pa.duration(unit) if type_name == "duration" else pa.type_for_alias(_ARROW_ALIASES.get(type_name, type_name))


def build_table(rows, types):
    return pa.table({name: pa.array([row[name] for row in rows], to_arrow_type(*types[name])) for name in rows[0]})


def cast_exactly(array, arrow_type):
    """Cast between a field's type and its source type. Decimals are converted through their text."""
    if pa.types.is_null(arrow_type):
        return pa.nulls(len(array))
    if pa.types.is_dictionary(arrow_type):
        return array.cast(arrow_type.value_type).dictionary_encode().cast(arrow_type)
    if pa.types.is_decimal(array.type) or pa.types.is_decimal(arrow_type):
        array = array.cast(pa.string())
    return array.cast(arrow_type)


def to_cells(values, field_type):
    """Assert that a column returned by the library has `field_type`, and convert it to cells."""
    array = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
    if field_type[0] in ("text", "date"):  # Arrow and pandas have several representations of these types.
        array = array.cast(to_arrow_type(*field_type))
    assert array.type == to_arrow_type(*field_type)
    if pa.types.is_temporal(array.type):
        array = array.view(pa.type_for_alias(f"int{array.type.bit_width}"))
    return array.to_pylist()
