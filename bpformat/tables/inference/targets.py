"""Resolution and validation of the targets, and inference of their task."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.errors import InputError
from bpformat.tables.alignment import check_index_order
from bpformat.tables.arrays import decode_array, get_null_mask, get_values, to_arrow
from bpformat.tables.field import Field
from bpformat.tables.inference.columns import read_typed_columns
from bpformat.tables.inference.roles import list_column_names
from bpformat.tables.table import Table
from bpformat.typing import ColumnLike, ColumnName, TableLike, TargetLike, Task

_MAX_COLUMN_LEVELS = 32


def split_target(target: TargetLike | None, table: Table) -> tuple[list[ColumnName], list[Field], list[pa.Array]]:
    """Resolve the `target` argument to `(names, fields, labels)`.

    If it names columns of `table`, only `names` is non-empty. If it contains labels, only `fields` and `labels` are.
    """
    if target is None or isinstance(target, str | int | np.integer) or _is_name_list(target, table):
        return list_column_names(target, table), [], []
    check_index_order("target", target, table.index)
    if isinstance(target, list | tuple):
        is_one_dimensional = not (target and isinstance(target[0], list | tuple | np.ndarray))
    else:
        is_one_dimensional = not hasattr(target, "shape") or len(target.shape) == 1
    if is_one_dimensional:
        name, column = getattr(target, "name", None), cast(ColumnLike, target)
        field = Field.from_column(name if isinstance(name, str) and name else "target", column)
        return [], [field], [field.cast_column(column)]
    fields, labels = read_typed_columns(cast(TableLike, target))
    # Integer names would collide with the feature names of an array.
    fields = [replace(field, name=f"target{field.name}") if type(field.name) is int else field for field in fields]
    return [], fields, labels


def _is_name_list(target: object, table: Table) -> bool:
    if not isinstance(target, list | tuple | range) and type(target).__name__ != "Index":
        return False
    names = cast(Sequence[object], target)
    if 0 < len(names) <= max(len(table.names), _MAX_COLUMN_LEVELS):
        keys = [names] if isinstance(names, tuple) and table.has_column(str(names)) else names
        if all(isinstance(key, tuple) and table.has_column(str(key)) for key in keys):
            return True
    if len(names) > len(table.names) or not all(isinstance(name, str | int | np.integer) for name in names):
        return False
    return len(names) != table.row_count or all(isinstance(name, str) and table.has_column(name) for name in names)


def require_no_missing(field: Field, values: pa.Array, row_offset: int, role: str) -> None:
    """Raise `InputError` if `values`, which start at row `row_offset` of the table, contain a null."""
    if values.null_count:
        row_index = row_offset + int(get_null_mask(values).argmax())
        raise InputError(
            f"Column {field.name!r} has a missing {role} in row {row_index} (zero-based); "
            "fill it in or remove such rows" + (", or pass missing_labels='keep'." if role == "label" else ".")
        )


def infer_task(task: Task | None, fields: Sequence[Field], labels: Sequence[pa.Array]) -> Task | None:
    """Validate `task` against the labels, or infer it from them if it is None."""
    if not fields:
        if task:
            raise InputError(f"task={task!r} needs a target; pass target=, or omit task.")
        return None
    targets = [(field, _drop_missing(values)) for field, values in zip(fields, labels, strict=True)]
    if task is None:
        names_by_task = {_infer_column_task(field, values): field.name for field, values in targets}
        if len(names_by_task) > 1:
            raise InputError(
                f"Target {names_by_task['classification']!r} suggests classification, but "
                f"{names_by_task['regression']!r} suggests regression; pass task='classification' or task='regression'."
            )
        (task,) = names_by_task
    if task == "regression":
        _check_regression_targets(targets)
    return task


def _drop_missing(labels: pa.Array) -> pa.Array:
    labels = decode_array(labels) if pa.types.is_floating(labels.type) else labels
    return labels.drop_null() if labels.null_count else labels


def _check_regression_targets(targets: Iterable[tuple[Field, pa.Array]]) -> None:
    for field, values in targets:
        if not field.is_number and field.type != "bool":
            raise InputError(
                f"Regression needs numbers, but target {field.name!r} has the type {field.type}; "
                "convert it, or pass task='classification'."
            )
        if not np.isfinite(get_values(values)).all():
            raise InputError(f"Target {field.name!r} contains an infinite value; correct it or remove such rows.")


def _infer_column_task(field: Field, labels: pa.Array) -> Task:
    is_numeric = field.is_number and not field.is_categorical
    if is_numeric and field.type.startswith("float") and ((data := get_values(labels)) != np.floor(data)).any():
        return "regression"
    value_counts = labels.value_counts()
    distinct_values, counts = value_counts.field(0), get_values(value_counts.field(1))
    distinct_count = len(value_counts)
    if not is_numeric:
        if distinct_count <= max(100, len(labels) // 2) and not _is_formatted_numbers(field, distinct_values):
            return "classification"
        raise InputError(
            f"Target {field.name!r} has {distinct_count} distinct values that are not all numeric, such as "
            f"{labels[0].as_py()!r}; pass task='regression' if they are quantities, or task='classification'."
        )
    minimum, maximum = (bound.as_py() for bound in pc.min_max(distinct_values).values())
    is_enumeration = minimum in (0, 1) and maximum - minimum + 1 == distinct_count
    has_repeats = len(labels) >= 2 * distinct_count
    if distinct_count <= 2 or (distinct_count <= 10 and (has_repeats or is_enumeration)):
        return "classification"
    if is_enumeration and has_repeats and (distinct_count <= 30 or counts.min() >= max(5, counts.mean() / 10)):
        return "classification"
    if distinct_count > 100 or (distinct_count > 20 and not has_repeats):
        return "regression"
    raise InputError(
        f"Target {field.name!r} has {distinct_count} distinct integers from {minimum:.0f} to {maximum:.0f}, which "
        "could be classes or quantities; pass task='classification' or task='regression'."
    )


def _is_formatted_numbers(field: Field, distinct_values: pa.Array) -> bool:
    """Return whether a text column contains mostly quantities such as $1,200, and not only digit codes."""
    if field.type != "text" or field.is_categorical or len(distinct_values) <= 20:
        return False
    cells = field.cast_column(distinct_values)
    is_quantity = pc.match_substring_regex(cells, r"^[-+$€£¥ ]*\d[\d., ]*[$€£¥%]?$")
    is_digit_code = pc.match_substring_regex(cells, r"^\d+$")
    return is_quantity.true_count >= 0.9 * len(cells) and is_digit_code.true_count < len(cells)


def encode_classes(labels: pa.Array) -> np.ndarray:
    """Return the class index of each label."""
    return get_values(to_arrow(labels).dictionary_encode().indices)
