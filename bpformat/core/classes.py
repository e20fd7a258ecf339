"""Matching of labels to stored classes, so that two forms of one label are one class."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from bpformat.core.row_source import RowSource
from bpformat.core.segment import Segment
from bpformat.tables.arrays import decode_array
from bpformat.tables.field import RecordValue, filter_used_values, to_record_values

_PREFIX_ROWS = 1 << 12
_MAX_REPORTED_CLASSES = 20


def normalize_label[Value](label: Value) -> Value | str:
    """Return a key that is equal for canonically equivalent text, and for TRUE and true."""
    if not isinstance(label, str):
        return label
    return label.lower() if label.lower() in ("true", "false") else unicodedata.normalize("NFC", label)


def has_other_forms(label: RecordValue) -> bool:
    """Return whether `label` is text that is not ASCII or that spells a boolean."""
    return isinstance(label, str) and (not label.isascii() or label.lower() in ("true", "false"))


def list_classes(chunks: Iterable[pa.Array]) -> list[RecordValue]:
    """Return the distinct values of a label column, in order of first occurrence."""
    return list(dict.fromkeys(value for chunk in chunks for value in to_record_values(decode_array(chunk.unique()))))


def replace_labels(labels: pa.Array, aliases: Mapping[RecordValue, RecordValue]) -> pa.Array:
    """Replace each text label that is a key of `aliases`."""
    if not aliases:
        return labels
    encoded = decode_array(labels).dictionary_encode()
    values = [aliases.get(value, value) for value in encoded.dictionary.to_pylist()]
    return pa.array(values, encoded.dictionary.type).take(encoded.indices)


class ClassMatcher:
    """Gives the incoming labels of one target their stored form, and collects the new classes."""

    def __init__(self, row_source: RowSource, position: int, recent_segments: Sequence[Segment]) -> None:
        """`recent_segments` are some of the dataset's segments, which are searched first, from the last."""
        self._row_source, self._position, self._recent_segments = row_source, position, recent_segments
        self._stored_forms: dict[RecordValue, RecordValue] = {}
        self._class_by_key: dict[RecordValue, RecordValue] | None = None
        self._new_classes: dict[RecordValue, object] = {}  # By record value, the value to display.

    def match_labels(self, labels: pa.Array) -> pa.Array:
        distinct_labels = labels.unique().drop_null()
        values = to_record_values(distinct_labels)
        unmatched = tuple(value for value in values if value not in self._stored_forms)
        if self._class_by_key is None:
            self._stored_forms |= {value: value for value in filter_used_values(unmatched, self._iter_prefixes())}
        for index, value in enumerate(values):
            if value in self._stored_forms:
                continue
            class_by_key, key = self._load_classes(), normalize_label(value)
            if key not in class_by_key:
                self._new_classes[value] = distinct_labels[index].as_py()
            self._stored_forms.setdefault(value, class_by_key.setdefault(key, value))
        aliases = {value: self._stored_forms[value] for value in values if self._stored_forms[value] != value}
        return replace_labels(labels, aliases)

    def iter_notices(self) -> Iterator[str]:
        if not self._new_classes:
            return
        near_matches: dict[RecordValue, RecordValue] = {}
        descriptions = []
        for value in self._load_classes().values():  # The stored classes come first.
            near_match = near_matches.setdefault(_fold_label(value), value)
            if value in self._new_classes:
                suffix = "" if near_match == value else f" (similar to {near_match!r})"
                descriptions.append(f"{self._new_classes[value]!r}{suffix}")
        for start in range(0, len(descriptions), _MAX_REPORTED_CLASSES):
            names = descriptions[start : start + _MAX_REPORTED_CLASSES]
            yield (
                f"Target {self._row_source.metadata.fields[self._position].name!r} has the new "
                f"{'classes' if names[1:] else 'class'} {', '.join(names)}; "
                "the columns of predict_proba follow classes, so they may have moved."
            )

    def _iter_prefixes(self) -> Iterator[pa.Array]:
        """Yield the first labels of each recent segment. They usually have every class, so no scan is needed."""
        for segment in reversed(self._recent_segments):
            yield segment.take_values(self._position, np.arange(min(len(segment), _PREFIX_ROWS)))

    def _load_classes(self) -> dict[RecordValue, RecordValue]:
        if self._class_by_key is None:
            self._class_by_key = {}
            for value in list_classes(self._row_source.iter_column_chunks(self._position)):
                self._stored_forms[value] = value
                self._class_by_key.setdefault(normalize_label(value), value)
        return self._class_by_key


def create_class_matchers(row_source: RowSource, recent_segments: Sequence[Segment]) -> list[ClassMatcher]:
    """Return a matcher for each target, or none unless the task is classification."""
    positions = row_source.metadata.label_columns if row_source.metadata.task == "classification" else ()
    return [ClassMatcher(row_source, position, recent_segments) for position in positions]


def describe_new_classes(matchers: Iterable[ClassMatcher]) -> list[str]:
    return [message for matcher in matchers for message in matcher.iter_notices()]


def _fold_label(label: RecordValue) -> RecordValue:
    return "".join(unicodedata.normalize("NFKC", label).casefold().split()) if isinstance(label, str) else label
