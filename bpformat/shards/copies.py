"""Detection of a converted copy beside its source, whose rows would count twice."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from bpformat._utils.storage import Location
from bpformat.errors import InputError
from bpformat.layouts.base import DatasetFile
from bpformat.layouts.registry import open_dataset_file

if TYPE_CHECKING:
    from bpformat.core.batch import Batch


def get_stem(file: DatasetFile) -> str:
    return file.path.stem.removesuffix(".ercp").removesuffix(".archive")


def get_counts(file: DatasetFile) -> Hashable:
    return tuple(file.description[name] for name in ("rows", "next_id", "source_bytes"))


def reject_converted_copies(files: Sequence[DatasetFile], get_key: Callable[[DatasetFile], Hashable]) -> None:
    """Raise `InputError` if two files with equal keys and different layouts start with the same rows."""
    groups = defaultdict[Hashable, list[DatasetFile]](list)
    for file in files:
        if not file.description["id"]:  # Otherwise the copy is rejected for its duplicate ids.
            groups[get_key(file)].append(file)
    for group in groups.values():
        if len({file.layout for file in group}) == 1:
            continue
        read_first_batch = cache(_read_first_batch)
        for first, second in itertools.combinations(group, 2):
            if first.layout != second.layout and _have_same_rows(*map(read_first_batch, (first.path, second.path))):
                raise InputError(
                    f"{first.path} and {second.path} are one dataset in two layouts, so its rows would count twice; "
                    "keep only one of them in the directory.",
                    path=second.path,
                )


def _read_first_batch(path: Location) -> "Batch | None":
    with open_dataset_file(path) as file:
        return next(iter(file.open_row_source().iter_batches()), None)


def _have_same_rows(first: "Batch | None", second: "Batch | None") -> bool:
    """Compare the rows whose ids are in both batches, because either file may have been updated since the copy."""
    if not first or not second:
        return False
    _, first_rows, second_rows = np.intersect1d(first.ids.to_numpy(), second.ids.to_numpy(), return_indices=True)
    if not len(first_rows) or not np.array_equal(first.codes[first_rows], second.codes[second_rows]):
        return False
    pairs = zip(first.columns, second.columns, strict=True)
    return all(
        left.type != right.type or left.take(first_rows).equals(right.take(second_rows)) for left, right in pairs
    )
