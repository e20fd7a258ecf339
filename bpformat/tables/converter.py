"""Conversion of a table's chunks to feature matrices."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bpformat.errors import InputError, emit_notice
from bpformat.tables.arrays import decode_array, is_number, is_text
from bpformat.tables.chunks import Chunk
from bpformat.tables.feature import Feature
from bpformat.tables.matrix_rules import MatrixRule, read_numeric_block
from bpformat.tables.parsing.options import TEXT_FORMAT

if TYPE_CHECKING:
    from bpformat.tables.parsing.cell_parser import CellParser

ABSENT = -1
"""The position of a feature that the table lacks."""


class FeatureConverter:
    """Converts the chunks of one table, and counts the unknown categories in them.

    `positions` gives the table position of each feature. Only the features at `required_indices` are converted, and
    those that are `ABSENT` are filled with zeros, unless `matrix_rule` makes them missing.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        positions: np.ndarray,
        required_indices: np.ndarray,
        *,
        is_query: bool,
        matrix_rule: MatrixRule = "",
    ) -> None:
        self._features, self._positions, self._is_query = features, positions, is_query
        self._matrix_rule = matrix_rule
        self._indices = required_indices[positions[required_indices] != ABSENT]
        self._is_numeric = np.array([features[index].is_numeric for index in self._indices], bool)
        self._parsers: dict[int, CellParser] = {}
        self.unseen_counts: dict[int, Counter[object]] = defaultdict(Counter)

    @property
    def positions(self) -> list[int]:
        """The positions of the table columns that must be read."""
        return self._positions[self._indices].tolist()

    def convert(self, chunk: Chunk) -> np.ndarray:
        """Return the chunk's feature matrix, as float32 if that is lossless and otherwise as float64."""
        is_passthrough = self._is_numeric.all() and not chunk.is_sparse and ABSENT not in self._positions
        if is_passthrough and (block := read_numeric_block(chunk, self._positions, self._matrix_rule)) is not None:
            block = block.astype(_choose_float_type(block.dtype), copy=False)
            return block if block.flags.forc else block.copy("K")
        block_indices = self._indices[self._is_numeric]
        block = (
            read_numeric_block(chunk, self._positions[block_indices], self._matrix_rule) if len(block_indices) else None
        )
        remaining_indices = self._indices if block is None else self._indices[~self._is_numeric]
        columns = {index: self._encode_column(chunk, index) for index in remaining_indices.tolist()}
        dtypes = {array.dtype for array in (*columns.values(), block) if array is not None}
        matrix: np.ndarray = np.zeros((chunk.row_count, len(self._features)), _choose_float_type(*dtypes), order="F")
        if self._matrix_rule == "absent_as_missing":
            matrix[:, self._positions == ABSENT] = np.nan
        if block is not None:
            matrix[:, block_indices] = block
        for index, column in columns.items():
            matrix[:, index] = column
        return matrix

    def report_unseen_categories(self) -> None:
        report_unseen_categories(self._features, self.unseen_counts)

    def _encode_column(self, chunk: Chunk, index: int) -> np.ndarray:
        feature, array = self._features[index], chunk.get_column(int(self._positions[index]))
        if feature.is_numeric and is_number(array.type):
            return feature.encode_array(array, self.unseen_counts[index])
        value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if is_text(value_type) and feature.field.type != "text":
            array = self._get_parser(chunk, index).parse_as(array, feature.field.arrow_type)
        elif is_text(value_type) and chunk.parse_options:
            cells, array = array, self._get_parser(chunk, index).parse(array, TEXT_FORMAT)
            if feature.has_category("?") and "?" not in chunk.parse_options.na:
                array = _restore_question_marks(cells, array)
        elif self._is_query and feature.field.type == "text" and is_number(value_type):
            _reject_category_codes(feature, decode_array(array).drop_null())
        return feature.encode_array(array, self.unseen_counts[index] if self._is_query else Counter())

    def _get_parser(self, chunk: Chunk, index: int) -> "CellParser":
        from bpformat.tables.parsing.cell_parser import CellParser

        feature, parser = self._features[index], self._parsers.get(index)
        if parser is None or (chunk.parse_options and chunk.parse_options != parser.parse_options):
            parser = CellParser(feature.name, chunk.parse_options, training_format=feature.text_format)
            self._parsers[index] = parser
        return parser


def report_unseen_categories(features: Sequence[Feature], unseen_counts: Mapping[int, Counter[object]]) -> None:
    """Emit one notice for all unknown categories. `unseen_counts` is keyed by feature index."""
    summaries = [
        f"{counts.total()} in column {features[index].name!r} (such as {next(iter(counts))!r})"
        for index, counts in unseen_counts.items()
        if counts
    ]
    if summaries:
        emit_notice(f"Categories that were unseen or rare in training are treated as missing: {'; '.join(summaries)}.")


def _restore_question_marks(cells: pa.Array, parsed: pa.Array) -> pa.Array:
    """Undo the parsing of "?" as a missing value."""
    import pyarrow.compute as pc

    text = decode_array(cells).cast(pa.large_string())
    return pc.if_else(pc.match_substring_regex(text, r"^\s*\?\s*$"), text, decode_array(parsed))


def _reject_category_codes(feature: Feature, values: pa.Array) -> None:
    if len(values) and not feature.has_numeric_categories:
        raise InputError(f"Column {feature.name!r} must contain text categories, got numbers such as {values[0]}.")


def _choose_float_type(*dtypes: np.dtype) -> type:
    return np.float32 if all(np.can_cast(dtype, np.float32) for dtype in dtypes) else np.float64
