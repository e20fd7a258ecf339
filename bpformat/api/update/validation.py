"""Checks of the tables that both `append` and `update_rows` take."""

from collections.abc import Sequence

import pyarrow as pa

from bpformat.core.metadata import DatasetMetadata
from bpformat.tables.arrays import find_labeled_rows
from bpformat.training.config import keeps_missing_labels
from bpformat.typing import ColumnName, MissingLabels

_MAX_REPORTED_NAMES = 20


def has_missing_labels(labels: Sequence[pa.Array]) -> bool:
    return bool(labels) and not find_labeled_rows(labels).all()


def resolve_missing_labels(metadata: DatasetMetadata, missing_labels: MissingLabels | None) -> bool:
    return keeps_missing_labels(missing_labels, any(field.source_type for field in metadata.targets))


def format_names(names: Sequence[ColumnName]) -> str:
    return ", ".join(map(repr, names[:_MAX_REPORTED_NAMES])) + (", ..." if names[_MAX_REPORTED_NAMES:] else "")
