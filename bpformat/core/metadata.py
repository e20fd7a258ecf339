"""Dataset metadata: model, field definitions and query defaults."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from bpformat.core.blend import Blend
from bpformat.core.model import Model
from bpformat.core.statistics import ColumnSummary
from bpformat.tables.field import Field
from bpformat.typing import ColumnName, Metric, Record, Task, Weights

AUTOMATIC_ID = Field("id", "int64")
ID_COLUMN = 0
"""The position of the ids in `DatasetMetadata.fields`."""

type StoredClassWeight = str | list[list[Any]] | None
"""The string "balanced", or pairs of a class (as a record value) and its weight in votes."""

type ClassCounts = list[list[list[Any]]]
"""For each target, sorted pairs of a class (as a record value) and its number of live rows."""

_MAX_SEGMENT_ROWS = 1 << 21
_MAX_SEGMENT_BYTES = 1 << 27


@dataclass(frozen=True)
class DatasetMetadata:
    """The part of a dataset whose size is independent of the row count."""

    model: Model
    task: Task | None = None
    targets: tuple[Field, ...] = ()
    id: Field | None = None
    """None for automatic ids, which are increasing int64 values below `next_id`."""
    kept: tuple[Field, ...] = ()
    next_id: int = 0
    k: int = 10
    metric: Metric = "hamming"
    weights: Weights = "uniform"
    class_weight: StoredClassWeight = None
    source_bytes: int | None = None
    metadata: Record = field(default_factory=dict)
    """The user's own key-value pairs."""
    tuning: Record = field(default_factory=dict)
    columns: tuple[ColumnSummary, ...] = ()
    """The columns of the table that the dataset was created from, in source order. Empty if the file has none."""
    unsampled_missing: tuple[int, ...] = ()
    """The features whose statistics have no missing value, although a written row had one."""
    class_counts: ClassCounts | None = None
    """Set by the writers of each layout. None if the counts are not stored."""
    lossless: int = 0
    """The number of trailing `kept` fields that `lossless=` added. They may be features too."""
    missing_labels: bool = False
    """Whether a label may be missing."""
    blend: Blend | None = None
    """If set, the default predictor is "blend"."""

    @property
    def complete_features(self) -> set[int]:
        """The features that have statistics, and no missing value in any written row."""
        names = {
            column.name
            for column in self.columns
            if column.statistics and not (column.statistics.missing_count or column.statistics.is_partial)
        }
        indices = {index for index, name in enumerate(self.model.schema.names) if name in names}
        return indices.difference(self.unsampled_missing)

    def add_incomplete_features(self, indices: Collection[int]) -> Self:
        """Record that the features at `indices` have missing values."""
        if not (indices and (new_indices := self.complete_features.intersection(indices))):
            return self
        return replace(self, unsampled_missing=tuple(sorted({*self.unsampled_missing, *new_indices})))

    @property
    def id_field(self) -> Field:
        return self.id or AUTOMATIC_ID

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The fields of the stored columns: id, targets, kept. A column's `position` is its index here."""
        return (self.id_field, *self.targets, *self.kept)

    @property
    def label_columns(self) -> range:
        """The positions of the targets."""
        return range(1, 1 + len(self.targets))

    @property
    def kept_columns(self) -> range:
        """The positions of the kept columns."""
        return range(self.label_columns.stop, self.label_columns.stop + len(self.kept))

    @property
    def lossless_columns(self) -> range:
        """The positions of the kept columns that `lossless=` added."""
        return self.kept_columns[len(self.kept) - self.lossless :]

    @cached_property
    def exact_features(self) -> dict[ColumnName, int]:
        """The position of each feature that is stored exactly."""
        names = set(self.model.schema.names)
        return {name: position for position in self.lossless_columns if (name := self.fields[position].name) in names}

    @property
    def is_extended(self) -> bool:
        """Whether the dataset uses lossless columns or missing labels, which readers of format 1 must reject."""
        return self.missing_labels or any(field.source_type for field in self.fields)

    @property
    def max_segment_rows(self) -> int:
        """The maximum number of rows in one search index, which bounds the memory needed to build it."""
        return max(1, min(_MAX_SEGMENT_ROWS, _MAX_SEGMENT_BYTES // self.model.forest.code_bytes))

    def replace_fields(self, fields: Iterable[Field]) -> Self:
        """Return a copy with new `fields`."""
        id_field, *others = fields
        targets, kept = others[: len(self.targets)], others[len(self.targets) :]
        return replace(self, id=self.id and id_field, targets=tuple(targets), kept=tuple(kept))
