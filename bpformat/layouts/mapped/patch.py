"""Patches: new values for some rows of a segment's column, which leave the column itself unchanged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bpformat.tables.arrays import decode_dictionary, from_numpy


class Patch(NamedTuple):
    rows: np.ndarray
    """Strictly increasing stored row indices."""
    values: pa.Array


def apply_patches(base: Patch, patches: Sequence[Patch]) -> pa.Array:
    """Return the values of the rows of `base`, each from the last patch that has the row."""
    indices, offset = np.arange(len(base.rows)), len(base.rows)
    for patch in patches:
        positions = base.rows.searchsorted(patch.rows)
        matches = np.flatnonzero(positions != base.rows.searchsorted(patch.rows, "right"))
        indices[positions[matches]] = offset + matches
        offset += len(patch.rows)
    return pa.concat_arrays([decode_dictionary(patch.values) for patch in (base, *patches)]).take(from_numpy(indices))


def merge_patches(patches: Sequence[Patch]) -> Patch:
    """Return one patch that has the effect of applying `patches` in order."""
    rows = np.concatenate([patch.rows for patch in patches])
    distinct_rows, reversed_indices = np.unique(rows[::-1], return_index=True)
    values = pa.concat_arrays([decode_dictionary(patch.values) for patch in patches])
    return Patch(distinct_rows, values.take(from_numpy(len(rows) - 1 - reversed_indices)))
