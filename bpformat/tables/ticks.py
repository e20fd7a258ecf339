"""Temporal values and large integers as int64 ticks, and bin edges between them.

A float cannot represent every tick, but it can represent the index of a tick's bin, which preserves the order exactly.
"""

import numpy as np
import pyarrow as pa

from bpformat.tables.arrays import ArrowArray, from_numpy, get_values
from bpformat.tables.field import Field

MIN_TICK, MAX_TICK = -(2**63), 2**63 - 1
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SECONDS_PER_DAY = 86_400
_SIGN_BIT = np.uint64(1 << 63)


def to_ticks(field: Field, array: pa.Array) -> np.ndarray:
    """Map values to int64, preserving order. Times are rounded down to the field's unit, and numbers are rounded up."""
    if field.is_time:
        field.check_temporal_type(array.type)
        ticks = get_values(array).astype(np.int64)
        source_rate, target_rate = get_ticks_per_day(array.type), get_ticks_per_day(field.arrow_type)
        if source_rate >= target_rate:
            return ticks // (source_rate // target_rate)
        factor = target_rate // source_rate
        return ticks.clip(-(MAX_TICK // factor), MAX_TICK // factor) * factor
    data, limits = get_values(array), np.iinfo(field.type)
    if data.dtype.kind == "f":
        data = np.ceil(np.nan_to_num(data.astype(np.float64))).clip(limits.min, np.nextafter(float(limits.max), 0))
    elif data.dtype.kind in "iu":
        data = data.clip(max(limits.min, np.iinfo(data.dtype).min), min(limits.max, np.iinfo(data.dtype).max))
    return _flip_unsigned(field, data.astype(field.type)).view(np.int64)


def from_ticks(field: Field, ticks: np.ndarray, null_mask: np.ndarray) -> ArrowArray:
    if field.type == "time":
        ticks = ticks.clip(0, get_ticks_per_day(field.arrow_type) - 1)
    return from_numpy(_flip_unsigned(field, ticks), null_mask, field.arrow_type)


def compute_midpoints(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Compute `(low + high) // 2` without overflow."""
    return (low >> 1) + (high >> 1) + (low & high & 1)


def compute_bin_edges(field: Field, ticks: np.ndarray) -> np.ndarray:
    """Return a bin edge between each pair of adjacent distinct ticks.

    An edge is the midpoint, rounded to the coarsest step that leaves it strictly between the two ticks.
    """
    distinct_ticks = np.unique(ticks)
    low, high = distinct_ticks[:-1], distinct_ticks[1:]
    midpoints = compute_midpoints(low, high)
    bin_edges = midpoints.copy()
    for step in _list_rounding_steps(field):
        unsigned_shift = 2**63 % step if field.type == "uint64" else 0
        # Rounding may overflow at the limits of int64. The range check below rejects such a result.
        rounded = midpoints + step // 2 - (midpoints % step + step // 2 + unsigned_shift) % step
        bin_edges = np.where((low < rounded) & (rounded < high), rounded, bin_edges)
    return bin_edges


def round_times(field: Field, ticks: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Round `ticks` to the coarsest step that stays in `[start, end]`, so that a spreadsheet preserves them."""
    if not field.is_time or field.type == "time":
        return ticks
    rounded = ticks
    for step in _list_rounding_steps(field):
        floor = ticks - ticks % step
        ceiling = floor + step
        is_ceiling_valid = (floor < ceiling) & (ceiling <= end)
        rounded = np.where(floor >= start, floor, np.where(is_ceiling_valid, ceiling, rounded))
    return rounded


def get_ticks_per_day(type: pa.DataType) -> int:
    if isinstance(type, pa.TimestampType | pa.DurationType | pa.Time32Type | pa.Time64Type):
        return _SECONDS_PER_DAY * _TICKS_PER_SECOND[type.unit]
    return 1 if type == pa.date32() else _SECONDS_PER_DAY * 1000


def _list_rounding_steps(field: Field) -> list[int]:
    """List, in increasing order, powers of 10 and, for a temporal field, the ticks per minute, hour and day."""
    if not field.is_time:
        return [10**power for power in range(1, 19)]
    ticks_per_second = get_ticks_per_day(field.arrow_type) // _SECONDS_PER_DAY
    decimal_steps = [10**power for power in range(1, 10) if 10**power <= ticks_per_second]
    clock_steps = [seconds * ticks_per_second for seconds in (60, 3600, _SECONDS_PER_DAY) if ticks_per_second]
    return decimal_steps + clock_steps


def _flip_unsigned(field: Field, data: np.ndarray) -> np.ndarray:
    """Flip the sign bit for a uint64 field, whose tick is its value minus 2**63. The operation is its own inverse."""
    return data.view(np.uint64) ^ _SIGN_BIT if field.type == "uint64" else data
