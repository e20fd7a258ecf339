"""The class counts of the live rows, which writers store so that `info` need not read the labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from bpformat import container
from bpformat.core.batch import Batch
from bpformat.core.metadata import ClassCounts, DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.errors import check_integrity
from bpformat.tables.arrays import decode_array
from bpformat.tables.field import RecordValue, to_record_values

_MAX_CLASSES = 1024
_MAX_PACKED_BYTES = 600


class ClassCounter:
    """Counts the classes of each target, starting from `class_counts`. For None, it counts nothing."""

    def __init__(self, class_counts: ClassCounts | None) -> None:
        self._counters = [Counter[RecordValue](dict(map(tuple, pairs))) for pairs in class_counts or ()]
        self._incomplete_features = set[int]()

    @classmethod
    def for_new_file(cls, metadata: DatasetMetadata) -> "ClassCounter":
        is_counted = metadata.task == "classification" and metadata.columns
        return cls([[] for _ in metadata.targets] if is_counted else None)

    @property
    def is_counting(self) -> bool:
        return bool(self._counters)

    @property
    def is_zero(self) -> bool:
        return not any(count for counter in self._counters for count in counter.values())

    def add_labels(self, labels: Sequence[pa.Array], weight: int = 1) -> None:
        """Count one array per target. A `weight` of -1 removes the rows."""
        for counter, column in zip(self._counters, labels, strict=False):
            value_counts = column.drop_null().value_counts()
            classes = to_record_values(decode_array(value_counts.field(0)))
            for value, count in zip(classes, to_record_values(value_counts.field(1)), strict=True):
                counter[value] += weight * count
        if sum(map(len, self._counters)) > _MAX_CLASSES:
            self._counters = []

    def count_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches`, count their labels, and collect their incomplete features for `apply_to`."""
        for batch in batches:
            self.add_labels(batch.labels)
            self._incomplete_features.update(batch.incomplete_features)
            yield batch

    def get_counts(self) -> ClassCounts | None:
        """Return the counts, or None if they are too large to store. A class without rows is omitted."""
        counts = [sorted([value, count] for value, count in (+counter).items()) for counter in self._counters]
        return counts if counts and len(container.pack_record(counts)) <= _MAX_PACKED_BYTES else None

    def apply_to(self, metadata: DatasetMetadata) -> DatasetMetadata:
        return replace(metadata.add_incomplete_features(self._incomplete_features), class_counts=self.get_counts())


def verify_class_counts(row_source: RowSource) -> None:
    """Raise `CorruptFileError` if stored class counts differ from the labels."""
    if (class_counts := row_source.metadata.class_counts) is None:
        return
    counter = ClassCounter(class_counts)
    for batch in row_source.iter_batches():
        counter.add_labels(batch.labels, -1)
    check_integrity(counter.is_zero, "the class counts do not match the labels")
