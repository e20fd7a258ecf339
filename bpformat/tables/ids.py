"""Uniqueness of row ids."""

import numpy as np
import pyarrow as pa

from bpformat.errors import InputError
from bpformat.tables.arrays import from_numpy, get_values, is_text
from bpformat.typing import ColumnName


def find_duplicate_ids(ids: pa.Array) -> pa.Array:
    """Return, sorted, each id that occurs more than once. `ids` must have no nulls."""
    if is_text(ids.type):
        import pyarrow.compute as pc

        sorted_ids = ids.sort()
        return sorted_ids[1:].filter(pc.equal(sorted_ids[1:], sorted_ids[:-1])).unique()
    values = np.sort(get_values(ids))  # Several times faster than Arrow's sort or hash table.
    return from_numpy(np.unique(values[1:][values[1:] == values[:-1]]), type=ids.type)


def require_unique_ids(name: ColumnName, ids: pa.Array) -> None:
    """Raise `InputError` if the id column `name` has a duplicate."""
    if len(duplicates := find_duplicate_ids(ids)):
        raise InputError(
            f"Column {name!r} has the duplicate id {format_ids(duplicates)}; "
            "ids must be unique, so correct them or name the column in keep= instead."
        )


def format_ids(ids: pa.Array) -> str:
    """Format the first id and the number of others for a message."""
    return repr(ids[0].as_py()) + (f" (and {len(ids) - 1} more)" if len(ids) > 1 else "")
