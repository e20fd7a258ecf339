"""Inference, from the training sample, of each column's encoding as a feature, or of its exclusion."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.errors import InputError, emit_notice
from bpformat.tables.arrays import ArrowArray, get_values
from bpformat.tables.chunks import Chunk
from bpformat.tables.converter import FeatureConverter
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field
from bpformat.tables.inference.categories import ValueCounts, is_free_text, is_representative, select_categories
from bpformat.tables.inference.column_types import TypedTable
from bpformat.tables.parsing.options import UNNAMED_PREFIX
from bpformat.tables.ticks import compute_bin_edges, to_ticks

_MIN_COUNTER_ROWS = 50
_MIN_NAMED_COUNTER_ROWS = 10
_MAX_COUNTER_STEP = 3
_ID_NAME = re.compile(
    r"(?i:^(id|idx|index|key|no|nr|#|level_0|(row|record|serial)[ _.]?(id|index|no|nr|num|number)?)\.?$|[ _.-]id$)"
    r"|[a-z](Id|ID)$"
)
_STORED_TEXT_FORMATS = (",", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y")
"""The formats that a schema stores, because a query's cells may be ambiguous without them."""
_VALUE_PATTERNS = {
    "numbers": r"^[-+]?[\d.,]*\d$",
    "dates": r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})\b",
}


def infer_features(
    typed_table: TypedTable, positions: Sequence[int], sample: Sequence[Chunk], kept_positions: Collection[int] = ()
) -> dict[int, Feature]:
    """Return the features, keyed by position. Free text and row numbers are excluded, with a notice."""
    table = typed_table.table
    fields = {position: typed_table.get_field(position) for position in positions}
    declared_categorical = set(map(table.find_column, table.categorical))
    numeric_fields = {
        position: field
        for position, field in fields.items()
        if field.is_number and not field.is_categorical and position not in declared_categorical
    }
    integer_positions, large_integer_positions = _find_integer_columns(numeric_fields, sample)
    numeric_positions = numeric_fields.keys() - large_integer_positions
    row_number_positions = [
        position
        for position in sorted(integer_positions)
        if len(fields) > 1 and _is_row_number(typed_table, sample, position, fields[position])
    ]
    if row_number_positions and len(row_number_positions) < len(fields):
        names = ", ".join(repr(fields.pop(position).name) for position in row_number_positions)
        emit_notice(
            f"Excluded from the features as a row index: {names}. Name such a column in id=, keep= or drop= to "
            "silence this notice; if it is a feature, convert it to floats and give it a descriptive name."
        )
    features, sample_counts = {}, {}
    for position, field in fields.items():
        text_format, is_declared = _get_stored_text_format(typed_table, position), position in declared_categorical
        if position in numeric_positions or (field.type == "bool" and not field.is_categorical):
            features[position] = Feature(field, is_integer=position in integer_positions, text_format=text_format)
            continue
        values = _read_sample_column(typed_table, sample, position).drop_null()
        if len(values) == 0 and str(field.name).startswith(UNNAMED_PREFIX):
            continue
        if field.type == "text" or field.is_categorical or is_declared:
            sample_counts[position] = ValueCounts.from_array(values)
            if field.type == "text" and typed_table.get_cell_parser(position) and not is_declared:
                _reject_invalid_cells(field, sample_counts[position].values)
        else:
            bin_edges = compute_bin_edges(field, to_ticks(field, values))
            features[position] = Feature(field, bin_edges=bin_edges, text_format=text_format)
    is_complete = sum(chunk.row_count for chunk in sample) == typed_table.row_count
    features |= _infer_categorical_features(typed_table, sample_counts, declared_categorical, is_complete)
    stored_positions = {*features, *kept_positions}
    free_text_names = [fields[position].name for position in sample_counts if position not in stored_positions]
    if free_text_names:
        emit_notice(
            f"Excluded from the features as free text or nearly unique: {', '.join(map(repr, free_text_names))}. "
            "Name such a column in keep= or id= to store it, or in drop= to silence this notice."
        )
    if not features and (lossless_positions := sample_counts.keys() & kept_positions):
        position = min(lossless_positions)
        # A schema needs a feature. One without categories is always missing, so no tree tests it.
        features[position] = Feature(replace(fields[position], categories=()), ())
        emit_notice("No column is usable as a feature, so all rows have the same code; their values are still stored.")
    if not features:
        raise InputError(
            f"{table.display_name} has no usable feature column; it needs numbers, dates or categories.",
            path=table.path,
        )
    return {position: features[position] for position in fields if position in features}


def _infer_categorical_features(
    typed_table: TypedTable, sample_counts: dict[int, ValueCounts], declared_positions: set[int], is_complete: bool
) -> dict[int, Feature]:
    """Return the columns of `sample_counts` that are not free text. Count all rows where the sample is too small."""
    fields = {position: typed_table.get_field(position) for position in sample_counts}
    text_positions = {
        position
        for position, field in fields.items()
        if field.type == "text" and field.dtype_kind != "ordered" and position not in declared_positions
    }
    # A sample exaggerates the fraction of singletons, so it excludes only the evident cases.
    value_counts = {
        position: counts
        for position, counts in sample_counts.items()
        if position not in text_positions or not is_free_text(counts, max_singleton_fraction=0.9)
    }
    recounted_positions = [
        position
        for position, counts in value_counts.items()
        if not is_complete and (fields[position].dtype_kind == "ordered" or not is_representative(counts))
    ]
    for position in recounted_positions:
        value_counts[position] = ValueCounts.from_array(fields[position].make_nulls(0))
    for chunk in typed_table.iter_chunks(recounted_positions) if recounted_positions else ():
        for position in recounted_positions:
            value_counts[position] = value_counts[position].add(typed_table.read_column(chunk, position))
    features, summaries = {}, []
    for position, counts in value_counts.items():
        if position in text_positions and is_free_text(counts):
            continue
        field, text_format = fields[position], _get_stored_text_format(typed_table, position)
        categories, omitted_count = select_categories(field, counts, position in declared_positions)
        features[position] = Feature(replace(field, categories=()), categories, text_format=text_format)
        if omitted_count:
            summaries.append(f"{100 * omitted_count / typed_table.row_count:.3g}% of rows in column {field.name!r}")
    if summaries:
        emit_notice(f"The forest treats the rarest categories as missing: {'; '.join(summaries)}.")
    return features


def _get_stored_text_format(typed_table: TypedTable, position: int) -> str:
    text_format = typed_table.get_text_format(position)
    return text_format if text_format in _STORED_TEXT_FORMATS else ""


def _read_sample_column(typed_table: TypedTable, sample: Sequence[Chunk], position: int) -> ArrowArray:
    return pa.concat_arrays([typed_table.read_column(chunk, position) for chunk in sample])


def _is_row_number(typed_table: TypedTable, sample: Sequence[Chunk], position: int, field: Field) -> bool:
    """Return whether an integer-valued column numbers the rows. Gaps are allowed, as filtering a table leaves them."""
    if field.name == f"{UNNAMED_PREFIX}0":
        return True
    has_id_name = bool(_ID_NAME.search(str(field.name)))
    min_row_count = _MIN_NAMED_COUNTER_ROWS if has_id_name else _MIN_COUNTER_ROWS
    if typed_table.row_count < min_row_count or not (has_id_name or "int" in field.type):
        return False
    column = _read_sample_column(typed_table, sample, position)
    if column.null_count or len(column) < 2:
        return False
    values, max_span = get_values(column), _MAX_COUNTER_STEP * typed_table.row_count
    is_increasing = bool((values[1:] > values[:-1]).all())
    if not has_id_name:
        return is_increasing and 0 <= 10 * int(values[0]) <= int(values[-1]) <= max_span
    is_dense = float(values.max()) - float(values.min()) <= max_span
    return is_increasing or (is_dense and len(np.unique(values)) == len(values))


def _find_integer_columns(fields: dict[int, Field], sample: Sequence[Chunk]) -> tuple[set[int], set[int]]:
    """Return the positions of the integer-valued columns, and of the integer columns too large for float64."""
    positions = np.array(list(fields), np.int64)
    converter = FeatureConverter(list(map(Feature, fields.values())), positions, np.arange(len(fields)), is_query=False)
    has_fraction, is_large = np.zeros(len(fields), bool), np.zeros(len(fields), bool)
    for chunk in sample if fields else ():
        matrix = converter.convert(chunk)
        has_fraction |= (matrix > np.floor(matrix)).any(axis=0)
        # From 2**52, no float64 threshold lies between two consecutive integers.
        is_large |= (np.abs(matrix) >= 2**52).any(axis=0)
    is_large &= np.array([field.type in ("int64", "uint64") for field in fields.values()], bool)
    return set(positions[~has_fraction].tolist()), set(positions[is_large].tolist())


def _reject_invalid_cells(field: Field, distinct_cells: ArrowArray) -> None:
    """Raise `InputError` if a few invalid cells would silently make a column of numbers or dates categorical."""
    if len(distinct_cells) < 12:
        return
    for value_kind, pattern in _VALUE_PATTERNS.items():
        invalid_cells = distinct_cells.filter(pc.invert(pc.match_substring_regex(distinct_cells, pattern)))
        if 0 < len(invalid_cells) <= min(3, len(distinct_cells) // 12):
            examples = ", ".join(repr(cell.as_py()[:40]) for cell in invalid_cells)
            raise InputError(
                f"Column {field.name!r} contains {value_kind}, except for {examples}; correct such a cell, "
                "pass it as na= if it denotes a missing value, or name the column in categorical= or drop=."
            )
        if len(invalid_cells) == 0 and value_kind == "dates":
            raise InputError(
                f"Column {field.name!r} contains dates such as {distinct_cells[0].as_py()!r}, but no single format "
                "matches them all; correct them, pass date_format=, or name the column in categorical= or drop=."
            )
