"""Column roles: which columns are targets, ids, kept or dropped."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bpformat._utils.validation import to_list
from bpformat.errors import InputError
from bpformat.tables.arrays import ArrowArray
from bpformat.tables.chunks import Chunk
from bpformat.tables.converter import FeatureConverter
from bpformat.tables.inference.column_types import TypedTable, infer_types
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, ColumnNames, StrPath, Task

type ColumnReader = Callable[[Chunk, int], pa.Array]
"""Returns the column at a position of a chunk, in the column's stored type."""


class FeatureChunk(NamedTuple):
    """The feature matrix of a chunk, with the columns that are stored exactly."""

    feature_matrix: np.ndarray
    labels: list[pa.Array]
    ids: pa.Array | None
    kept: list[pa.Array]


@dataclass(frozen=True)
class ColumnRoles:
    """The positions of the columns that are not features."""

    targets: list[int]
    id: list[int]
    kept: list[int]
    dropped: list[int]
    separate_labels: list[pa.Array]
    """The labels that were passed separately from the table."""
    names: Sequence[ColumnName]
    """The names of all the table's columns."""
    exact_features: Collection[int] = ()
    """The kept columns that may be features too."""
    lossless_positions: Collection[int] = ()

    @classmethod
    def from_names(
        cls,
        table: Table,
        names: Sequence[ColumnNames | None],
        separate_labels: list[pa.Array],
        message_suffix: str = "",
    ) -> "ColumnRoles":
        """Resolve `names`, which has four items: the names of the target, id, kept and dropped columns."""
        targets, id, kept, dropped = (
            [table.find_column(name, message_suffix) for name in list_column_names(role_names, table)]
            for role_names in names
        )
        if len(id) > 1:
            raise InputError(f"id must name one column, got {len(id)}; combine them into one column first.")
        role_counts = Counter([*targets, *id, *kept, *set(dropped)])
        if duplicates := [position for position, count in role_counts.items() if count > 1]:
            raise InputError(
                f"Column {table.names[duplicates[0]]!r} is named twice in target, id, keep and drop; give it one role."
            )
        dropped += [position for position in map(table.find_column, table.index_columns) if position not in role_counts]
        return cls(targets, id, kept, dropped, separate_labels, table.names)

    def add_lossless(self, positions: Sequence[int]) -> "ColumnRoles":
        """Keep those of these columns that have no other role, without excluding them from the features."""
        index_columns = sorted(set(positions).intersection(self.dropped))  # A saved pandas index is never a feature.
        added = sorted(set(positions).difference(self.stored_positions, index_columns))
        dropped = sorted(set(self.dropped).difference(index_columns))
        kept = [*self.kept, *index_columns, *added]
        return replace(self, kept=kept, dropped=dropped, exact_features=added, lossless_positions=set(positions))

    def infer_types(
        self,
        table: Table,
        positions: Sequence[int],
        task: Task | None,
        *,
        passthrough_positions: Collection[int] = (),
        spool_directory: StrPath | None = None,
        threads: int | None = None,
    ) -> AbstractContextManager[TypedTable]:
        """Infer the types of the columns at `positions`, each by the rules of its role."""
        kept_positions = set(self.kept).difference(self.exact_features)  # Features have the types of a lossy file.
        return infer_types(
            table,
            positions,
            exact_positions=[*self.id, *kept_positions, *(() if task == "regression" else self.targets)],
            lossless_positions=self.lossless_positions,
            id_positions=self.id,
            class_label_positions=set(self.targets if task == "classification" else ()),
            passthrough_positions=passthrough_positions,
            spool_directory=spool_directory,
            threads=threads,
        )

    @cached_property
    def non_feature_positions(self) -> set[int]:
        """The positions of all columns that have a role."""
        return {*self.stored_positions, *self.dropped}.difference(self.exact_features)

    @property
    def stored_positions(self) -> list[int]:
        """The positions of the columns that are stored exactly."""
        return [*self.targets, *self.id, *self.kept]

    def skip_unstorable_records(self, table: Table) -> Table:
        """Skip empty records if they lack a required label or id, unless separate labels count them as rows."""
        if table.is_typed or self.separate_labels or not (self.targets or self.id):
            return table
        from bpformat.tables.io.records import skip_empty_records

        return skip_empty_records(table)

    def convert_chunks(
        self, chunks: Iterator[Chunk], converter: FeatureConverter, read_column: ColumnReader
    ) -> Iterator[FeatureChunk]:
        """Split each chunk into its feature matrix, labels, ids and kept columns."""

        def read_exact_column(chunk: Chunk, position: int) -> pa.Array:
            values = read_column(chunk, position)
            if pa.types.is_floating(values.type):
                _reject_rounded_decimals(self.names[position], chunk.get_column(position), values)
            return values

        row_offset = 0
        for chunk in chunks:
            if self.targets:
                labels = [read_column(chunk, position) for position in self.targets]
            else:
                labels = [column.slice(row_offset, chunk.row_count) for column in self.separate_labels]
            ids = read_exact_column(chunk, self.id[0]) if self.id else None
            row_offset += chunk.row_count
            self.check_label_count(row_offset, is_total=False)
            feature_matrix = converter.convert(chunk)
            kept = [read_exact_column(chunk, position) for position in self.kept]
            yield FeatureChunk(feature_matrix, labels, ids, kept)
        self.check_label_count(row_offset)
        converter.report_unseen_categories()

    def check_label_count(self, row_count: int, is_total: bool = True) -> None:
        """Require one separately passed label per row. Unless `is_total`, `row_count` is only a lower bound."""
        if not self.separate_labels:
            return
        label_count = len(self.separate_labels[0])
        if label_count < row_count or (is_total and label_count > row_count):
            raise InputError(
                f"target has {label_count} labels for {'' if is_total else 'at least '}{row_count} rows; "
                "pass one label per row."
            )


def list_column_names(names: object, table: Table) -> list[ColumnName]:
    """Convert one name or several to a list. A tuple is one name if `table` has it, as with MultiIndex columns."""
    return [str(names)] if isinstance(names, tuple) and table.has_column(str(names)) else to_list(names)


def _reject_rounded_decimals(name: ColumnName, source: ArrowArray, converted: ArrowArray) -> None:
    """Reject decimals that change when stored as float64, which is exact for 15 digits but not always for more."""
    if pa.types.is_decimal(source.type) and source.type.precision > 15:
        for decimal, number in zip(source.to_pylist(), converted.to_pylist(), strict=True):
            if decimal is not None and decimal != Decimal(repr(number)):
                raise InputError(
                    f"Column {name!r} contains {decimal}, which has too many digits to be stored exactly; "
                    "convert the column to text, or to floats if rounding is acceptable."
                )
