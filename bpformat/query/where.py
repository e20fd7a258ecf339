"""Resolution of `where=` to a mask. Conditions are evaluated once for each state of a dataset."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bpformat._utils.optional import is_instance_of
from bpformat.core.row_source import RowReader
from bpformat.errors import InputError, emit_notice
from bpformat.query.label_encoder import read_labeled_mask
from bpformat.query.row_mask import RowMask, cache_by_size
from bpformat.typing import Condition, ValueArray, WhereLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _ConditionKey:
    """A hashable condition. The text of an expression abbreviates long sets, so its serialization identifies it."""

    identity: str | bytes
    condition: Condition = field(compare=False)


class MaskCache:
    """The masks of the conditions that were used most recently."""

    def __init__(self, row_reader: RowReader) -> None:
        self._row_reader = row_reader
        self._evaluate = cache_by_size(partial(_evaluate_conditions, row_reader), row_reader.row_count // 8)
        self.exclude_unlabeled = cache_by_size(partial(_exclude_unlabeled, row_reader), row_reader.row_count // 4)

    def resolve(self, where: WhereLike, load_ids: Callable[[], ValueArray]) -> RowMask:
        if (conditions := _list_conditions(where)) is not None:
            return self._evaluate_all(conditions)
        mask, row_count = np.asarray(where), self._row_reader.row_count
        if mask.dtype != bool or mask.shape != (row_count,):
            raise InputError(
                "where must be a condition such as 'year>=2020', a list of conditions, an Arrow expression, "
                f"or a boolean mask over the {row_count} ids, got {mask.dtype}{list(mask.shape)}."
            )
        if hasattr(where, "iloc"):
            mask = _align_mask(mask, where.index, load_ids(), self._row_reader.metadata.id is None)  # type: ignore[union-attr, arg-type]
        return RowMask.from_numpy(mask)

    def _evaluate_all(self, conditions: Sequence[Condition]) -> RowMask:
        try:
            keys = [_ConditionKey(item if isinstance(item, str) else pickle.dumps(item), item) for item in conditions]
        except pa.ArrowException as error:
            raise InputError(f"where must refer to columns by name: {error}.") from None
        return self._evaluate(*keys)


def _list_conditions(where: WhereLike) -> Sequence[Condition] | None:
    """Return the conditions in `where`, or None if it is a mask."""
    items = where if isinstance(where, list | tuple) else [where]
    if all(map(_is_condition, items)):
        return items  # type: ignore[return-value]
    if items is where and (_is_condition(items[0]) or not np.isscalar(items[0])):
        raise InputError("A list in where must contain only conditions; combine masks with &, and pass one mask.")
    return None


def _align_mask(mask: np.ndarray, index: "pd.Index", ids: ValueArray, are_ids_automatic: bool) -> np.ndarray:
    """Put the values of a Series in row order, or raise `InputError` if its `index` makes that order ambiguous."""
    import pandas as pd

    row_indices, id_index = pd.RangeIndex(len(mask)), pd.Index(ids)
    if index.equals(id_index) or (index.equals(row_indices) and isinstance(index, pd.RangeIndex)):
        return mask
    if index.is_unique and not are_ids_automatic and ((order := index.get_indexer(id_index)) >= 0).all():
        return mask[order]
    # Row numbers in another order come either from a reordered mask, or from a table that was shuffled before compress.
    if index.is_unique and any((index.get_indexer(keys) >= 0).all() for keys in (id_index, row_indices)):
        raise InputError(
            "where is a Series whose index has the row numbers in another order; pass where.sort_index() to match "
            "them, or where.to_numpy() if the Series is in the order of ds.ids."
        )
    emit_notice("where is a Series whose index is not the ids, so it is matched to the rows by position.")
    return mask


def _is_condition(item: object) -> bool:
    return isinstance(item, str) or is_instance_of(item, "pyarrow.compute", "Expression")


def _evaluate_conditions(row_reader: RowReader, *keys: _ConditionKey) -> RowMask:
    from bpformat.query.filters import evaluate_condition

    mask = np.ones(row_reader.row_count, bool)
    for key in keys:
        mask &= evaluate_condition(row_reader, key.condition)
    return RowMask.from_numpy(mask)


def _exclude_unlabeled(row_reader: RowReader, mask: RowMask | None) -> RowMask:
    is_labeled = read_labeled_mask(row_reader)
    return RowMask.from_numpy(is_labeled if mask is None else is_labeled & mask.to_numpy())
