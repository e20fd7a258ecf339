"""Removal of the values of deleted rows from a dataset's metadata."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bpformat._utils.validation import to_list
from bpformat.core.classes import normalize_label
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.model import Model
from bpformat.core.row_source import RowSource
from bpformat.errors import InputError, check_integrity, emit_notice
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field, RecordValue, filter_used_values
from bpformat.typing import ColumnName

type CategoryNames = Iterable[object] | Mapping[ColumnName, object] | str | float
"""The categories to erase from every feature, or from each named feature."""

type CategoryIndices = Sequence[Sequence[int]]
"""Pairs of a feature's index and the index of one of its categories."""


def drop_unused_values(metadata: DatasetMetadata, dataset: RowSource) -> DatasetMetadata:
    """Drop the declared categories, class weights and classes of the blend that no row of `dataset` uses."""
    fields = [
        replace(field, categories=filter_used_values(field.categories, dataset.iter_column_chunks(position)))
        for position, field in enumerate(metadata.fields)
    ]
    class_weight = metadata.class_weight
    if isinstance(class_weight, list):
        weight_by_class = dict(map(tuple, class_weight))
        used_classes = filter_used_values(tuple(weight_by_class), dataset.iter_column_chunks(metadata.label_columns[0]))
        class_weight = [[value, weight_by_class[value]] for value in used_classes] or None
    if (blend := metadata.blend) and blend.classes:
        pairs = zip(blend.classes, map(dataset.iter_column_chunks, metadata.label_columns), strict=True)
        blend = blend.select_classes([filter_used_values(tuple(classes), chunks) for classes, chunks in pairs])
    return replace(metadata.replace_fields(fields), class_weight=class_weight, blend=blend)


def select_categories(dataset: RowSource, erase: CategoryNames | None) -> CategoryIndices:
    """Select the categories in `erase`, and those of exactly stored features that no row uses."""
    features = dataset.metadata.model.schema.features
    selected = set(_find_unused_categories(dataset))
    names_by_column = erase if isinstance(erase, Mapping) else {None: erase}
    for column, names in names_by_column.items():
        candidates = {index: feature for index, feature in enumerate(features) if column in (None, feature.name)}
        if column is not None and not candidates:
            raise InputError(f"erase names the column {column!r}, which is not a feature.")
        name_list: list[Any] = to_list(names)
        keys = set(map(_normalize_name, name_list))
        matched_keys = set()
        for feature_index, feature in candidates.items():
            for index, key in _match_categories(feature, keys):
                selected.add((feature_index, index))
                matched_keys.add(key)
        if unknown := [name for name in name_list if _normalize_name(name) not in matched_keys]:
            emit_notice(f"erase has {len(unknown)} names that are no feature's category, such as {unknown[0]!r}.")
    return sorted(map(list, selected))


def erase_categories(model: Model, categories: CategoryIndices) -> Model:
    """Replace `categories` by placeholders. Category indices, and so codes, are unchanged. It is idempotent."""
    features = list(model.schema.features)
    for feature_index, pairs in itertools.groupby(sorted(map(tuple, categories)), lambda pair: pair[0]):
        indices = {index for _, index in pairs}
        check_integrity(
            feature_index < len(features) and max(indices) < len(features[feature_index].categories or ()),
            "an erased category is out of range",
        )
        feature = features[feature_index]
        old_values = feature.categories or ()
        remaining = {value for index, value in enumerate(old_values) if index not in indices}
        placeholders = (value for value in _iter_placeholders(feature.field) if value not in remaining)
        values = tuple(next(placeholders) if index in indices else value for index, value in enumerate(old_values))
        field = replace(feature.field, categories=tuple(filter(remaining.__contains__, feature.field.categories)))
        features[feature_index] = replace(feature, field=field, categories=values)
    return replace(model, schema=replace(model.schema, features=tuple(features))) if categories else model


def _find_unused_categories(dataset: RowSource) -> Iterator[tuple[int, int]]:
    positions = {field.name: position for position, field in enumerate(dataset.metadata.fields) if position}
    for feature_index, feature in enumerate(dataset.metadata.model.schema.features):
        if feature.categories and feature.name in positions and feature.field.type != "bool":
            unused = np.arange(len(feature.categories))
            for chunk in dataset.iter_column_chunks(positions[feature.name]):
                unused = np.setdiff1d(unused, feature.encode_array(chunk, Counter()))
            yield from ((feature_index, index) for index in unused.tolist())


def _normalize_name(name: object) -> str:
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    return " ".join(normalize_label(str(name)).split())


def _match_categories(feature: Feature, keys: set[str]) -> Iterator[tuple[int, str]]:
    """Yield the index and key of each matching category. Keys are text, as the command line's names are."""
    if keys and feature.categories and feature.field.type != "bool":
        names = feature.field.from_record_values(feature.categories).to_pylist()
        yield from ((index, key) for index, key in enumerate(map(_normalize_name, names)) if key in keys)


def _iter_placeholders(field: Field) -> Iterator[RecordValue]:
    if field.type == "text":
        return (f"<erased {number}>" for number in itertools.count(1))
    if field.is_time:
        return itertools.count()
    if field.type.startswith("float"):
        return itertools.count(-(2.0**24))
    return itertools.count(np.iinfo(field.type).max, -1)
