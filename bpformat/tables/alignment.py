"""Validation of pandas objects that are matched to a table's rows by position."""

from typing import TYPE_CHECKING, cast

from bpformat.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def check_index_order(name: str, values: object, table_index: "pd.Index | None") -> None:
    """Raise `InputError` if the parameter `name` is a pandas object with the labels of `table_index` in another order.

    Aligning would be a guess: after `reset_index` on a shuffled table, the positions match and the labels do not.
    """
    if table_index is None or not hasattr(values, "iloc"):
        return
    index = cast("pd.Series", values).index
    if (index.nlevels, len(index)) != (table_index.nlevels, len(table_index)) or index.equals(table_index):
        return
    if index.isin(table_index).all() and table_index.isin(index).all():
        raise InputError(
            f"The index of {name} has the table's row labels in another order; pass {name}.loc[table.index] to match "
            f"rows by label, or {name}.to_numpy() to match them by position."
        )
