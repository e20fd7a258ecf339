"""The stored description of a table's features, which converts every query to a feature matrix."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from bpformat._utils.limits import MAX_COLUMNS
from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import InputError, check_integrity
from bpformat.tables.arrays import to_arrow
from bpformat.tables.chunks import compute_chunk_rows
from bpformat.tables.converter import ABSENT, FeatureConverter
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field, to_record_values
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.tables.matrix_rules import MatrixRule
from bpformat.tables.row_converter import RowConverter
from bpformat.tables.table import Table
from bpformat.typing import ColumnLike, ColumnName, IntArray, Record, TableLike

FeatureIndices = Sequence[int] | np.ndarray | None
"""The indices of the features that a forest tests, or None for all features."""


@dataclass(frozen=True)
class Schema:
    """The features of a model, and the column layout of the table that it was trained on."""

    features: tuple[Feature, ...]
    target_positions: tuple[int, ...] = ()
    """The positions of the targets in the training table, which are needed to match unnamed columns."""
    other_positions: tuple[int, ...] = ()
    """The positions of the training table's columns that are neither features nor targets."""
    matrix_rule: MatrixRule = ""
    """How an imported model's library reads a numeric matrix."""

    @classmethod
    def from_names(
        cls, names: int | Iterable[ColumnName], categories: Mapping[int, ColumnLike] | None = None
    ) -> "Schema":
        """Create the schema of an imported model.

        `names` is the feature names or their count. `categories` maps a feature index to its categories, in the order
        of the model's category codes.
        """
        names = range(names) if isinstance(names, int | np.integer) else names
        features = [Feature(Field(name if type(name) is int else str(name), "float64")) for name in names]
        for index, values in (categories or {}).items():
            array = to_arrow(values)
            field = Field.from_arrow_type(features[index].name, array.type)
            array = field.cast_column(array)
            if array.null_count or len(array.unique()) < len(array):
                raise InputError(f"The categories of column {field.name!r} must be distinct and not missing.")
            features[index] = Feature(field, tuple(to_record_values(array)))
        return cls(tuple(features))

    @cached_property
    def names(self) -> list[ColumnName]:
        return [feature.name for feature in self.features]

    @cached_property
    def unordered_category_counts(self) -> IntArray:
        """The number of categories of each feature, or 0 unless it is categorical and unordered."""
        counts = [0 if feature.is_ordered else len(feature.categories or ()) for feature in self.features]
        return np.array(counts, np.int64)

    def select_bin_edges(self, edge_indices: Mapping[int, ArrayLike]) -> "Schema":
        """Keep only the bin edges at `edge_indices`, which is keyed by feature index. Other features keep none."""
        features = list(self.features)
        for index, feature in enumerate(features):
            if feature.bin_edges is not None:
                selected = np.unique(np.array(edge_indices.get(index, ()), np.int64))
                features[index] = replace(feature, bin_edges=feature.bin_edges[selected])
        return replace(self, features=tuple(features))

    def reorder_categories(self, orders: Mapping[int, Iterable[int]]) -> "Schema":
        """Make category `orders[index][i]` the new category `i` of feature `index`. Omitted categories are dropped."""
        features = list(self.features)
        for index, order in orders.items():
            categories = features[index].categories or ()
            features[index] = replace(features[index], categories=tuple(categories[old_index] for old_index in order))
        return replace(self, features=tuple(features))

    def to_record(self) -> Record:
        records = [feature.to_record() for feature in self.features]
        distinct_records = {repr(record): record for record in records}
        record_indices = {key: index for index, key in enumerate(distinct_records)}
        return {
            "names": None if self.names == self._feature_positions.tolist() else self.names,
            "kinds": list(distinct_records.values()),
            "columns": [record_indices[repr(record)] for record in records],
            "targets": list(self.target_positions),
            "others": list(self.other_positions),
            **({"matrix_rule": self.matrix_rule} if self.matrix_rule else {}),
        }

    @classmethod
    def from_record(cls, record: Any) -> "Schema":
        check_integrity(isinstance(record, dict), "the schema is malformed")
        lists = [record.get(key) for key in ("kinds", "columns", "targets", "others")]
        check_integrity(
            all(isinstance(values, list | tuple) and len(values) <= MAX_COLUMNS for values in lists),
            "the schema is malformed",
        )
        feature_records, record_indices, target_positions, other_positions = lists
        check_integrity(
            all(is_integer_in_range(index, 0, len(feature_records) - 1) for index in record_indices),
            "a feature's index into 'kinds' is out of range",
        )
        non_feature_positions = [*target_positions, *other_positions]
        column_count = len(record_indices) + len(non_feature_positions)
        check_integrity(
            all(is_integer_in_range(position, 0, column_count - 1) for position in non_feature_positions),
            "a column's position is out of range",
        )
        check_integrity(
            len(set(non_feature_positions)) == len(non_feature_positions), "two columns have the same position"
        )
        if (names := record.get("names")) is None:
            names = np.delete(np.arange(column_count), non_feature_positions).tolist()
        check_integrity(
            isinstance(names, list | tuple) and all(type(name) in (str, int) for name in names), "a feature has no name"
        )
        check_integrity(
            len(set(map(str, names))) == len(names) == len(record_indices),
            "the schema does not have one distinct name for each feature",
        )
        templates = [Feature.from_record(feature_record) for feature_record in feature_records]
        features = tuple(templates[index].rename(name) for name, index in zip(names, record_indices, strict=True))
        matrix_rule = record.get("matrix_rule", "")
        check_integrity(matrix_rule in get_args(MatrixRule.__value__), "the schema has an unknown matrix rule")
        return cls(features, tuple(target_positions), tuple(other_positions), matrix_rule)

    def iter_matrices(self, table: TableLike, required_features: FeatureIndices = None) -> Iterator[np.ndarray]:
        """Convert a table or a single row to 2-D float chunks. Features that are not required may have any value."""
        row_converter = self.get_row_converter(required_features)
        if (matrix := row_converter.convert(table)) is not None:
            return iter([matrix])
        if isinstance(table, np.ndarray) and table.shape == (len(self.features),) and not table.dtype.names:
            table = table[None]
        if type(table) is np.ndarray and row_converter.is_all_numeric and self._is_float_matrix(table):
            step = compute_chunk_rows(len(self.features))
            return (table[start : start + step] for start in range(0, len(table), step))
        return self._convert_chunks(table, required_features)

    def get_row_converter(self, required_features: FeatureIndices = None) -> RowConverter:
        """Return the cached converter for small in-memory inputs."""
        indices = self.resolve_indices(required_features)
        if (converter := self._row_converters.get(key := indices.tobytes())) is None:
            find_positions = partial(self.find_positions, required_features=indices)
            converter = RowConverter(self.features, indices, find_positions, self.matrix_rule)
            self._row_converters[key] = converter
        return converter

    def _is_float_matrix(self, array: np.ndarray) -> bool:
        is_float = array.dtype in (np.float32, np.float64)
        return is_float and array.shape[1:] == (len(self.features),) and array.flags.c_contiguous

    def _convert_chunks(self, table: TableLike, required_features: FeatureIndices) -> Iterator[np.ndarray]:
        with open_resolved_table(table) as source:
            converter = self.create_converter(source, required_features)
            yield from map(converter.convert, source.iter_chunks(sorted({*converter.positions}) or [0]))
        converter.report_unseen_categories()

    def create_converter(
        self, table: Table, required_features: FeatureIndices = None, excluded_positions: Collection[int] = ()
    ) -> FeatureConverter:
        indices = self.resolve_indices(required_features)
        positions = self.find_positions(table, indices, excluded_positions)
        return FeatureConverter(self.features, positions, indices, is_query=True, matrix_rule=self.matrix_rule)

    def resolve_indices(self, indices: FeatureIndices) -> np.ndarray:
        """Convert feature indices to an array, expanding None to all features."""
        return np.arange(len(self.features)) if indices is None else np.asarray(indices, np.int64)

    def adapt_to_table(
        self, table: Table, target_positions: Sequence[int], excluded_positions: Collection[int]
    ) -> "Schema":
        """Adopt the names and column layout of `table`, if this is the schema of a model fitted on an unnamed array."""
        if self.names != list(range(len(self.features))) or self.target_positions or self.other_positions:
            return self
        positions = self.find_positions(table, (), excluded_positions).tolist()
        if ABSENT in positions or positions != sorted(positions):
            return self
        names = [table.names[position] for position in positions]
        features = tuple(feature.rename(name) for feature, name in zip(self.features, names, strict=True))
        other_positions = sorted({*range(len(table.names))} - {*positions, *target_positions})
        return Schema(features, tuple(target_positions), tuple(other_positions), self.matrix_rule)

    def find_positions(
        self, table: Table, required_features: FeatureIndices = (), excluded_positions: Collection[int] = ()
    ) -> np.ndarray:
        """Return the position of each feature in `table`, or `ABSENT`.

        Raise `InputError` if a required feature is absent. The columns at `excluded_positions` are not features.
        """
        text_names = {name for name in self.names if isinstance(name, str) and not name.isdigit()}
        if names_in_first_row := text_names.intersection(table.first_row):
            raise InputError(
                f"The first row of {table.display_name} appears to contain column names, "
                f"such as {min(names_in_first_row)!r}; pass header=True.",
                path=table.path,
            )
        schema_has_names = any(isinstance(name, str) for name in self.names)
        table_has_names = any(isinstance(name, str) for name in table.names)
        if table.omits_zeros and not schema_has_names:
            return self._match_libsvm_columns(table)
        if not table.is_named or (
            not schema_has_names and table_has_names and not all(map(table.has_column, self.names))
        ):
            return self._match_by_position(table, excluded_positions)
        positions = np.full(len(self.features), ABSENT)
        required_indices = set(self.resolve_indices(required_features).tolist())
        for index, name in enumerate(self.names):
            is_required = index in required_indices and not (table.omits_zeros and str(name).isdigit())
            if is_required or table.has_column(name):
                positions[index] = table.find_column(name, ", which the forest needs; add it or rename it")
        return positions

    def _match_libsvm_columns(self, table: Table) -> np.ndarray:
        """Match by position. A LIBSVM file ends at the last feature that it uses, which its labels follow."""
        column_count, max_column_count = len(table.names) - 1, len(self.features) + len(self.other_positions)
        if column_count > max_column_count:
            raise InputError(
                f"{table.display_name} has {column_count} features, expected at most {max_column_count}.",
                path=table.path,
            )
        return np.where(self._positions_without_targets < column_count, self._positions_without_targets, ABSENT)

    def _match_by_position(self, table: Table, excluded_positions: Collection[int]) -> np.ndarray:
        feature_count, column_count = len(self.features), len(table.names)
        if column_count - len(excluded_positions) == feature_count:
            return np.delete(np.arange(column_count), list(excluded_positions))
        # The table may have all the training columns, all except the targets, or only the features.
        positions_by_column_count = {
            feature_count + len(self.other_positions) + len(self.target_positions): self._feature_positions,
            feature_count + len(self.other_positions): self._positions_without_targets,
            feature_count: np.arange(feature_count),
        }
        if (positions := positions_by_column_count.get(column_count)) is None:
            expected_counts = " or ".join(map(str, sorted(positions_by_column_count)))
            raise InputError(
                f"{table.display_name} has {column_count} columns, expected {expected_counts}; "
                "they are matched by position, so pass the training table's columns in their original order.",
                path=table.path,
            )
        if conflicts := set(excluded_positions).intersection(positions.tolist()):
            raise InputError(
                f"Column {table.names[min(conflicts)]!r} is at position {min(conflicts)}, "
                "where the forest expects a feature; add the missing column.",
                path=table.path,
            )
        return positions

    @cached_property
    def _feature_positions(self) -> np.ndarray:
        """The positions of the features in the training table."""
        non_feature_positions = [*self.target_positions, *self.other_positions]
        return np.delete(np.arange(len(self.features) + len(non_feature_positions)), non_feature_positions)

    @cached_property
    def _positions_without_targets(self) -> np.ndarray:
        return self._feature_positions - np.searchsorted(sorted(self.target_positions), self._feature_positions)

    @cached_property
    def _row_converters(self) -> dict[bytes, RowConverter]:
        return {}
