"""Threshold selection for trained trees: few distinct thresholds, with few digits, that equal no training value.

Interval `i` of a column lies between its sorted distinct values `i` and `i + 1`. A split may use any interval in the
gap between the rows that it sends left and right, so splits whose gaps overlap can use the same threshold.
"""

import numpy as np

from bpformat._utils.jit import bare_kernel

_MAX_GRID_DECIMALS = 4
_MAX_FLOAT = np.finfo(np.float64).max


def choose_thresholds(
    values: np.ndarray, offsets: np.ndarray, max_left_index: np.ndarray, min_right_index: np.ndarray
) -> np.ndarray:
    """Return a threshold for each split, given the indices of the `values` on the two sides of its gap.

    `values` has the sorted distinct values of all columns, each of which starts at its entry in `offsets`.
    """
    margin = (min_right_index - max_left_index) // 4  # Staying near the middle of the gap preserves accuracy.
    first, last = max_left_index + margin, min_right_index - 1 - margin
    group, intersections = np.empty_like(first), np.empty((2, len(first)), first.dtype)
    group_count = _group_overlapping_ranges(first, last, np.argsort(last, kind="stable"), group, *intersections)
    first, last = intersections[:, :group_count]
    with np.errstate(all="ignore"):
        decimals = _infer_decimals(values, offsets)[np.searchsorted(offsets, first, side="right") - 1]
        preferred = _choose_between(values[first], values[last + 1], decimals)
        while (first < last).any():  # Bisect for the interval that contains the preferred threshold.
            middle = (first + last + 1) // 2
            is_below = preferred < values[middle]
            first, last = np.where(is_below, first, middle), np.where(is_below, np.maximum(first, middle - 1), last)
        return _choose_between(values[first], values[first + 1], decimals)[group]


@bare_kernel
def _group_overlapping_ranges(
    first: np.ndarray,
    last: np.ndarray,
    order_by_last: np.ndarray,
    group: np.ndarray,
    common_first: np.ndarray,
    common_last: np.ndarray,
) -> int:
    """Partition inclusive ranges into the fewest groups that each have a non-empty intersection.

    Fills in the group of each range and the first and last element of each intersection. Returns the group count.
    """
    group_count = 0
    for split in order_by_last:
        if group_count == 0 or first[split] > common_last[group_count - 1]:
            common_first[group_count], common_last[group_count] = first[split], last[split]
            group_count += 1
        common_first[group_count - 1] = max(common_first[group_count - 1], first[split])
        group[split] = group_count - 1
    return group_count


def _infer_decimals(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the number of decimals that each column had before any cast to float32, or -1 if it is large."""
    column_decimals = np.full(len(offsets) - 1, -1)
    for decimals in range(_MAX_GRID_DECIMALS, -1, -1):
        rounded = np.round(values, decimals)
        is_off_grid = (rounded != values) & (rounded.astype(np.float32) != values)
        column_decimals[~np.logical_or.reduceat(np.append(is_off_grid, False), offsets[:-1])] = decimals
    return column_decimals


def _choose_between(low: np.ndarray, high: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    """Return a short decimal in the middle half of each gap, half a step off the grid of `decimals` if there is one."""
    start, end = _replace_infinite_bounds(low, high)
    # Where possible, the threshold also separates the two values after a cast to float32.
    start32, end32 = start.astype(np.float32), end.astype(np.float32)
    narrow_start, narrow_end = np.maximum(start, start32), np.minimum(end, end32)
    is_separable = (start32 < end32) & (narrow_start < narrow_end)
    start, end = np.where(is_separable, narrow_start, start), np.where(is_separable, narrow_end, end)
    middle, radius = start / 2 + end / 2, end / 4 - start / 4
    half_step = np.where(decimals < 0, 0, 0.5 / 10.0**decimals)
    threshold = _find_shortest_decimal(middle - half_step, radius)
    off_grid = _round_to_power_of_ten(_round_to_power_of_ten(threshold, -decimals) + half_step, -decimals - 1)
    threshold = np.where(decimals < 0, threshold, off_grid)
    threshold = np.where((start < threshold) & (threshold < end), threshold, middle)
    return np.where((low < threshold) & (threshold < high), threshold, low)  # No float lies between adjacent floats.


def _replace_infinite_bounds(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace an infinite bound of each gap by a finite one on the scale of the other bound."""
    anchor = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
    span = 2 * np.maximum(np.abs(anchor), 1)
    start, end = np.where(np.isinf(low), anchor - span, low), np.where(np.isinf(high), anchor + span, high)
    return np.maximum(start, -_MAX_FLOAT), np.minimum(end, _MAX_FLOAT)


def _find_shortest_decimal(middle: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return the decimal with the fewest digits within `radius` of `middle`."""
    # The range contains a multiple of this power of ten, and at most one multiple of the next.
    exponent = np.floor(np.log10(2 * radius))
    coarse = _round_to_power_of_ten(middle, exponent + 1)
    return np.where(np.abs(coarse - middle) <= radius, coarse, _round_to_power_of_ten(middle, exponent))


def _round_to_power_of_ten(value: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    power = 10.0 ** np.abs(exponent)  # A positive power is exact, unlike its reciprocal.
    return np.where(exponent < 0, np.rint(value * power) / power, np.rint(value / power) * power)
