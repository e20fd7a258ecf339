"""Construction of DataFrames from arrays, without the per-column overhead and the type inference of pandas."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from bpformat.typing import ValueArray

if TYPE_CHECKING:
    import pandas as pd

type Column = tuple[Hashable, ValueArray]
"""A name and its values."""


def build_frame(columns: Sequence[Column], row_count: int) -> "pd.DataFrame":
    """Copy `columns` to a DataFrame, with their dtypes unchanged and with the names of `make_names_unique`."""
    import pandas as pd
    from pandas.api.internals import create_dataframe_from_blocks

    blocks: list[tuple[Any, np.ndarray]] = []
    positions_by_dtype = defaultdict(list)
    for position, (_, values) in enumerate(columns):
        if isinstance(values, np.ndarray):
            positions_by_dtype[values.dtype].append(position)
        else:
            blocks.append((values.copy(), np.array([position])))
    for dtype, positions in positions_by_dtype.items():
        blocks.append((np.array([columns[position][1] for position in positions], dtype), np.array(positions)))
    labels = _create_labels(tuple([name for name, _ in columns])).view()
    return create_dataframe_from_blocks(blocks, pd.RangeIndex.from_range(range(row_count)), labels)


def concatenate_frames(*frames: "pd.DataFrame") -> "pd.DataFrame":
    """Join frames of equal length side by side, with the names of `make_names_unique`."""
    import pandas as pd

    combined = pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)
    return combined.set_axis(make_names_unique(combined.columns.tolist()), axis=1)


def make_names_unique(names: Iterable[Hashable]) -> list[Any]:
    """Append underscores to each name that duplicates an earlier one."""
    unique_names: dict[Hashable, None] = {}
    for name in names:
        while name in unique_names:
            name = f"{name}_"
        unique_names[name] = None
    return list(unique_names)


def unwrap_series(series: "pd.Series") -> ValueArray:
    """Return a NumPy array if the dtype is NumPy's, and otherwise an extension array."""
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


@lru_cache(16)
def _create_labels(names: tuple[Hashable, ...]) -> "pd.Index":
    import pandas as pd

    return pd.Index(make_names_unique(names))
