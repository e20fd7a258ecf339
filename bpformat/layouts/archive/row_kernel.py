"""The kernel that codes rows: traverse the trees, track each column's interval, and code only the undecided splits.

`intervals` is a ring buffer of the latest rows, with `stride` intervals per row. An interval states that a column's
value, if not missing, lies between the positions `low` and `high`. For a categorical column, they bound its set bits
in `allowed`.
"""

import numpy as np

from bpformat._utils.intrinsics import clip_lanes, count_ones, get_bit_length, load_row, store_row, sum_lanes
from bpformat._utils.jit import bare_kernel, inline
from bpformat.forest.structure import LEAF
from bpformat.layouts.archive.coder import code_bit, combine_keys, hash_key
from bpformat.layouts.archive.splits import SCALE, SCALE_BITS

INTERVAL_DTYPE = np.dtype([("low", "i4"), ("high", "i4"), ("may_be_missing", "i4"), ("reference_offset", "i4")])
"""`reference_offset` is the backward distance in the ring buffer to the interval that best predicts this one."""

_MAX_FACTOR = 11_000


@bare_kernel
def code_rows(
    state: np.ndarray,
    data: np.ndarray,
    start: int,
    stop: int,
    first_row: int,
    codes: np.ndarray,
    hints: np.ndarray,
    leaves: np.ndarray,
    tree_offsets: np.ndarray,
    depth: int,
    nodes: np.ndarray,
    masks: np.ndarray,
    word_offsets: np.ndarray,
    all_categories: np.ndarray,
    allowed: np.ndarray,
    initial_intervals: np.ndarray,
    intervals: np.ndarray,
    stride: int,
    tables: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Fill `leaves`. Encoding reads `codes` only at undecided splits, so the caller must check that the two agree."""
    ring_mask = len(intervals) - 1
    for row in range(start, stop):
        row_offset = ((first_row + row) * stride) & ring_mask
        previous_offset = (row_offset - stride) & ring_mask
        for column in range(len(initial_intervals)):
            intervals[np.uint64(row_offset + column)] = initial_intervals[column]
        for word in range(len(all_categories)):
            allowed[word] = all_categories[word]
        row_factors, hint = load_row(factors, 0) * 0, hash_key(hints[row])
        first_leaf_hash, last_leaf_hash = 0, 0
        for tree in range(len(tree_offsets) - 1):
            node, bit_index = tree_offsets[tree], tree * depth
            while True:
                split = nodes[np.uint64(node)]
                column = split.column
                if column == LEAF:
                    break
                interval = intervals[np.uint64(row_offset + column)]
                position, low, high = split.position, interval.low, interval.high
                if position >= 0:
                    left_size, right_size = min(high, position) - low, high - max(low, position)
                else:
                    left_size, right_size = _count_sides(allowed, word_offsets[column], masks, ~position, low, high)
                # Bit 0 is set if the row can go left, and bit 1 if it can go right.
                feasible_sides = (
                    (left_size > 0) | (right_size > 0) << 1 | interval.may_be_missing << split.missing_right
                )
                bit = feasible_sides >> 1
                if feasible_sides == 3:
                    previous = intervals[np.uint64(previous_offset + column)]
                    reference = intervals[np.uint64((row_offset + column - interval.reference_offset) & ring_mask)]
                    if position >= 0:
                        split_key, side = column, _compare_to_threshold(previous, position)
                        octile = position >> (SCALE_BITS - 3)
                        # A narrow interval depends less on the rest of its row.
                        damping = (SCALE_BITS + 1 - get_bit_length(max(high - low, 0))) >> 1
                    else:
                        split_key, side, octile, damping = ~node, _compare_to_set(previous, masks, ~position), 0, 0
                    reference_distance = (reference.low + reference.high - 2 * position) >> (SCALE_BITS - 5)
                    reference_width = (reference.high - reference.low) >> (SCALE_BITS - 1)
                    reference_context = _get_signed_bit_length(reference_distance)
                    previous_context = side * 4 + (previous.low >= high) * 2 + (previous.high <= low)
                    size_context = get_bit_length(max(left_size, 0)) * 128 + get_bit_length(max(right_size, 0)) * 4
                    # Most contexts are not hashed, so that the splits of a path share cache lines.
                    contexts = (
                        last_leaf_hash + node,
                        first_leaf_hash + node,
                        hint + node,
                        hint + split_key * 8 + octile,
                        hash_key(combine_keys(position, (low << 32) + high)) + column,
                        split_key * 257 + previous_context,
                        (size_context + (low == 0) * 2 + (high == SCALE)) * 257 + previous_context,
                        split_key * 65 + reference_width * 16 + reference_context,
                    )
                    column_factors = load_row(factors, column)
                    bias = sum_lanes(column_factors * row_factors) >> (8 + damping)
                    input_bit = codes[np.uint64(row), np.uint64(bit_index >> 3)] >> (~bit_index & 7) & 1
                    bit, error = code_bit(state, data, tables, contexts, bias, input_bit)
                    error >>= damping
                    updated_factors = column_factors + ((row_factors * error + (1 << 21)) >> 22)
                    store_row(factors, column, clip_lanes(updated_factors, _MAX_FACTOR))
                    row_factors = clip_lanes(row_factors + ((column_factors * error + (1 << 15)) >> 16), _MAX_FACTOR)
                    interval.may_be_missing &= bit == split.missing_right
                    if position >= 0:
                        interval.low = max(low, position * bit)
                        interval.high = min(high, position + (bit << SCALE_BITS))
                    else:
                        interval.low, interval.high = _restrict_categories(
                            allowed, word_offsets[column], masks, ~position, low, high, bit
                        )
                node += 1 + (-bit & (split.right - node - 1))  # Branchless, because the bit is unpredictable.
                bit_index += 1
            leaves[row, tree] = node
            last_leaf_hash = hash_key(node + 1)
            first_leaf_hash = first_leaf_hash if tree else last_leaf_hash


@inline
def _get_signed_bit_length(value: int) -> int:
    sign = value >> 63
    return get_bit_length(value ^ sign) ^ sign


@inline
def _compare_to_threshold(interval: np.record, position: int) -> int:
    """Return the signed log distance of an interval from a threshold: positive to its right, and 0 if it spans it."""
    return get_bit_length(max(interval.low - position + 1, 0)) - get_bit_length(max(position - interval.high + 1, 0))


@inline
def _compare_to_set(interval: np.record, masks: np.ndarray, mask_offset: int) -> int:
    """Return an interval's width, capped at 2, and negated if its lowest category is not in the set."""
    is_member = masks[mask_offset + (interval.low >> 6)] >> (interval.low & 63) & 1
    return (2 * is_member - 1) * min(interval.high - interval.low, 2)


@inline
def _count_sides(
    allowed: np.ndarray, word_offset: int, masks: np.ndarray, mask_offset: int, low: int, high: int
) -> tuple[int, int]:
    """Count the allowed categories outside and inside a set."""
    left_size, right_size = 0, 0
    for word in range(low >> 6, (high + 63) >> 6):
        categories, members = allowed[np.uint64(word_offset + word)], masks[np.uint64(mask_offset + word)]
        left_size += count_ones(categories & ~members)
        right_size += count_ones(categories & members)
    return left_size, right_size


@inline
def _restrict_categories(
    allowed: np.ndarray, word_offset: int, masks: np.ndarray, mask_offset: int, low: int, high: int, bit: int
) -> tuple[int, int]:
    """Allow only the categories on one side of a set, and return their new `low` and `high`."""
    new_low, new_high = 0, 0
    for word in range(low >> 6, (high + 63) >> 6):
        kept = allowed[np.uint64(word_offset + word)] & (masks[np.uint64(mask_offset + word)] ^ (bit - 1))
        allowed[np.uint64(word_offset + word)] = kept
        if kept:
            new_low = new_low if new_high else word * 64 + get_bit_length(kept & -kept) - 1
            new_high = word * 64 + get_bit_length(kept)
    return new_low, new_high
