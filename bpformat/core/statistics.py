"""Summaries of the columns of the table that a dataset was created from. Updates do not change them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bpformat.typing import ColumnName, ColumnRole

UNKNOWN_DTYPE = "unknown"
MAX_QUANTILES = 513

type QuantileRuns = tuple[tuple[float, int], ...]
"""Pairs of an increasing value and the number of consecutive quantiles that have it."""


@dataclass(frozen=True)
class ColumnStatistics:
    """The distribution of a column in a sample of rows."""

    row_count: int
    missing_count: int
    """The rows that the forest sees as missing, which include those with a category that the schema lacks."""
    quantile_runs: QuantileRuns = ()
    """`quantiles`, run-length encoded."""
    category_counts: tuple[int, ...] = ()
    """The count of each of the feature's categories, or 0 if it is not recorded."""
    is_partial: bool = False
    """Whether the sample comes from only the start of the table, which misrepresents a sorted table."""

    @property
    def missing_rate(self) -> float:
        return self.missing_count / self.row_count

    @property
    def quantiles(self) -> list[float]:
        """Rounded quantiles of the finite values, at evenly spaced levels from 0 to 1. Ticks, for a binned feature."""
        return [value for value, count in self.quantile_runs for _ in range(count)]


@dataclass(frozen=True)
class ColumnSummary:
    """One column of the source table."""

    name: ColumnName
    role: ColumnRole
    dtype: str
    reason: str = ""
    """Why a dropped column was left out."""
    statistics: ColumnStatistics | None = None


def format_dtype(type_record: Sequence[object]) -> str:
    """Format a field's record without its name, as in "int64", "category" or "timestamp[us, UTC]"."""
    type_name, unit, zone, dtype_kind = [*type_record, "", "", ""][:4]
    if dtype_kind in ("category", "ordered"):
        return "category"
    return f"{type_name}[{unit}{f', {zone}' if zone else ''}]" if unit else str(type_name)


def mark_partial(columns: Sequence[ColumnSummary]) -> tuple[ColumnSummary, ...]:
    """Return `columns` with statistics that describe only the start of a table."""
    return tuple(
        replace(column, statistics=replace(column.statistics, is_partial=True)) if column.statistics else column
        for column in columns
    )
