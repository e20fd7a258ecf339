"""A categorical of intervals that pandas can write to Parquet."""

from collections.abc import Sequence
from typing import Self

import pandas as pd
import pyarrow as pa

from bpformat.probability.domain import format_value


class IntervalCategorical(pd.Categorical):
    """A categorical whose intervals convert to Arrow as text.

    pyarrow cannot write a dictionary of intervals to Parquet. The interval dtype is no substitute: it has no `.cat`,
    and does not convert to Arrow with a time zone.
    """

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        labels = self.rename_categories(lambda value: format_value(value) if isinstance(value, pd.Interval) else value)
        return pa.array(pd.Categorical(labels), type)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self], axis: int = 0) -> Self:
        """Retain the subclass in `pandas.concat`. Despite its name, this is a documented `ExtensionArray` method."""
        return cls(super()._concat_same_type(to_concat, axis))  # type: ignore[misc]
