"""A reference to one shard, and the check that shards are compatible in their descriptions."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bpformat.errors import InputError, check_integrity
from bpformat.layouts.base import DatasetFile
from bpformat.typing import Record, StrPath

SHARED_FOREST_HINT = "shards must share one forest, so compress each with forest= set to that of the first"

_CATEGORIES_INDEX = 5  # In a field's record, the categories follow the name, type, unit, zone and dtype kind.
_SOURCE_TYPE_INDEX = 6
_INTEGER_TYPES = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))
_FLOAT_TYPES = ("float32", "float64")

type _FieldRecord = list[Any]


class Shard(NamedTuple):
    """One commit of one file, and its id offset in the dataset. This is all that a worker receives."""

    path: StrPath
    commit_id: str
    row_count: int
    id_offset: int
    """Added to the shard's automatic ids."""
    id_stop: int
    """An exclusive upper bound of its automatic ids, including `id_offset`."""


def are_ids_ordered(shards: Sequence[Shard]) -> bool:
    """Return whether automatic ids increase from shard to shard, as they do unless an earlier one was appended to."""
    return all(previous.id_stop <= shard.id_offset for previous, shard in itertools.pairwise(shards))


def merge_descriptions(files: Sequence[DatasetFile]) -> Record:
    """Return the first file's description with the source size, promoted types and categories of all files."""
    descriptions = [file.description for file in files]
    expected = _select_shared_properties(descriptions[0])
    for file in files[1:]:
        for name, actual in _select_shared_properties(file.description).items():
            if actual != expected[name]:
                is_forest = name in ("trees", "depth", "features")
                hint = SHARED_FOREST_HINT if is_forest else "shards must agree, including in types"
                raise InputError(
                    f"{file.path} has {name} {actual}, but {files[0].path} has {expected[name]}; {hint}.",
                    path=file.path,
                )
    merged = dict(descriptions[0])
    for name, allows_fractions in ("targets", merged["task"] == "regression"), ("kept", True):
        columns = zip(*(description[name] for description in descriptions), strict=True)
        merged[name] = [_merge_fields(fields, name, allows_fractions) for fields in columns]
    merged["id"] = merged["id"] and _merge_fields([description["id"] for description in descriptions], "id", False)
    merged["missing_labels"] = any(description["missing_labels"] for description in descriptions)
    merged["unsampled_missing"] = sorted(set().union(*(item["unsampled_missing"] for item in descriptions)))
    source_sizes = [description["source_bytes"] for description in descriptions]
    merged["source_bytes"] = None if None in source_sizes else sum(source_sizes)
    class_counts = [description["class_counts"] for description in descriptions]
    merged["class_counts"] = None if None in class_counts else list(map(_sum_class_counts, *class_counts, strict=True))
    if merged["columns"] and any(description["columns"] != merged["columns"] for description in descriptions):
        merged["columns"] = merged["columns"] | {"partial": True}  # The statistics describe only the first shard.
    return merged


def _sum_class_counts(*pair_lists: list[list[Any]]) -> list[list[Any]]:
    totals = Counter[Any]()
    for value, count in itertools.chain(*pair_lists):
        totals[value] += count
    return sorted(map(list, totals.items()))


def _select_shared_properties(description: Record) -> Record:
    def select_name_and_type(field: _FieldRecord) -> _FieldRecord:
        source_types = field[_SOURCE_TYPE_INDEX : _SOURCE_TYPE_INDEX + 1]
        return [
            field[0],
            "number" if field[1] in _INTEGER_TYPES + _FLOAT_TYPES else field[1],
            *filter(None, field[2:4]),
            *(name if "<" in name or "(" in name else "lossless" for name in source_types if name),
        ]

    return {
        **{name: description[name] for name in ("trees", "depth", "features", "task")},
        "lossless feature count": description["lossless"],
        **{name: list(map(select_name_and_type, description[name])) for name in ("targets", "kept")},
        "id": description["id"] and select_name_and_type(description["id"]),
    }


def _merge_fields(fields: Sequence[_FieldRecord], role: str, allows_fractions: bool) -> _FieldRecord:
    name, type_name = fields[0][0], fields[0][1]
    if any(field[1] != type_name for field in fields):
        types = sorted({field[1] for field in fields})
        if (type_name := _find_common_type(types, allows_fractions)) is None:
            raise InputError(
                f"A shard has {role} column {name!r} as {types[0]}, and another as {types[-1]}; "
                "no type represents both exactly, so give them the same type."
            )
    if fields[0][_CATEGORIES_INDEX - 1 : _CATEGORIES_INDEX] not in (["category"], ["ordered"]):
        promoted = [name, type_name, "", "", "", [], type_name] if fields[0][_SOURCE_TYPE_INDEX:] else [name, type_name]
        return next((field for field in fields if field[1] == type_name), promoted)
    category_lists = [field[_CATEGORIES_INDEX] for field in fields if len(field) > _CATEGORIES_INDEX]
    for categories in category_lists:
        is_valid = isinstance(categories, list) and all(isinstance(value, str | int | float) for value in categories)
        check_integrity(is_valid, "a field's categories are malformed")
    values = itertools.chain(*category_lists)
    if type_name in _FLOAT_TYPES:
        values = itertools.chain(float(value) if type(value) is int else value for value in values)
    other_items = fields[0][_SOURCE_TYPE_INDEX:] if fields[0][1] == type_name else []
    return [name, type_name, *fields[0][2:_CATEGORIES_INDEX], list(dict.fromkeys(values)), *other_items]


def _find_common_type(types: Sequence[str], allows_fractions: bool) -> str | None:
    """Return the narrowest type to which `append` could promote each of `types`."""
    candidates = _INTEGER_TYPES if set(types).isdisjoint(_FLOAT_TYPES) else ("float64",) * allows_fractions
    return next((wide for wide in candidates if all(np.can_cast(narrow, wide) for narrow in types)), None)
