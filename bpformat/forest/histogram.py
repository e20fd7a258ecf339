"""The search for the best threshold on one column of one node.

A row's statistics are a vector of lanes: its count, its weight, and its weighted targets. The score of a set of rows is
the sum of its squared target sums divided by its weight. That is the Gini criterion for class indicators, the squared
error for numbers, and the Newton gain for gradients.

The bins span only the keys that the node has, so they become finer with depth. A key is a rank, or `MISSING_RANK`.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from bpformat._utils.intrinsics import IntrinsicDefinition, Values, get_bit_length
from bpformat._utils.jit import inline

COUNT, WEIGHT, FIRST_OUTPUT = range(3)
BLOCK_LANES = 4
MISSING_RANK = 0
MAX_BINS = 256
SLOT_COUNT = 4 * (MAX_BINS + 3)

_MIN_BINS = 16
_LEFT, _MISSING, _TOTAL = range(3)


class Workspace(NamedTuple):
    """The rows of the node that is being split, by position in the node, and scratch arrays."""

    statistics: np.ndarray
    """float32[position, lane]."""
    class_lanes: np.ndarray
    """The lane to which each row adds its weight. Empty if `statistics` has the targets."""
    slots: np.ndarray
    histogram: np.ndarray
    """float64[slot, lane]. Zero between uses."""
    sums: np.ndarray
    """float64[3, lane]: of the rows left of a threshold, the rows with a missing value, and all rows."""


class Node(NamedTuple):
    """The size of the node that is being split, and the constraints on its split."""

    row_count: int
    lane_count: int
    min_leaf: int
    l2_penalty: float


class Split(NamedTuple):
    """A key above `max_left_key` goes right."""

    score: float
    """-inf if there is no valid split."""
    max_left_key: int
    missing_right: bool
    shift: int
    """Each bin that was compared has `1 << shift` keys."""


@intrinsic
def add_block(
    _: Context,
    destination: types.Array,
    destination_row: types.Integer,
    source: types.Array,
    source_row: types.Integer,
    lane: types.Integer,
) -> IntrinsicDefinition:
    """Add `BLOCK_LANES` lanes from `lane` of a float matrix's row to a float64 matrix's, with one vector addition."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        def get_pointer(index: int) -> ir.Value:
            array_type, indices = signature.args[index], [args[index + 1], args[4]]
            array = context.make_array(array_type)(context, builder, args[index])
            pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
            return builder.bitcast(
                pointer, ir.VectorType(context.get_data_type(array_type.dtype), BLOCK_LANES).as_pointer()
            )

        pointer = get_pointer(0)
        total, addend = builder.load(pointer, align=8), builder.load(get_pointer(2), align=4)
        addend = addend if addend.type == total.type else builder.fpext(addend, total.type)
        builder.store(builder.fadd(total, addend), pointer, align=8)

    return types.none(destination, types.intp, source, types.intp, types.intp), codegen


@inline
def sum_rows(workspace: Workspace, node: Node) -> float:
    """Store the totals of a node, and return its score without a split."""
    sums, statistics = workspace.sums, workspace.statistics
    for lane in range(sums.shape[1] if node.lane_count > BLOCK_LANES else BLOCK_LANES):
        sums[_TOTAL, lane] = 0
    for lane in range(0, statistics.shape[1], BLOCK_LANES):
        for position in range(node.row_count):
            add_block(sums, _TOTAL, statistics, position, lane)
    for position in range(node.row_count if len(workspace.class_lanes) else 0):
        sums[_TOTAL, workspace.class_lanes[position]] += statistics[position, WEIGHT]
    square_sum = 0.0
    for lane in range(FIRST_OUTPUT, node.lane_count):
        square_sum += sums[_TOTAL, lane] ** 2
    return square_sum / (sums[_TOTAL, WEIGHT] + node.l2_penalty)


@inline
def get_total(workspace: Workspace, lane: int) -> float:
    return workspace.sums[_TOTAL, lane]


@inline
def choose_shift(node: Node, key_count: int) -> int:
    """Return the bin width at which scanning the bins costs about as much as filling them."""
    bin_count = min(MAX_BINS, max(_MIN_BINS, node.row_count // node.lane_count))
    return get_bit_length((key_count - 1) // bin_count)


@inline
def find_split(workspace: Workspace, node: Node, keys: np.ndarray, first_key: int, key_count: int, shift: int) -> Split:
    """Compare the boundaries of bins of `1 << shift` keys, over `key_count` keys from `first_key`.

    Bin 0 has the missing values. The keys below and above the range have one bin each.
    """
    last_bin = ((key_count - 1) >> shift) + 3
    # Consecutive rows use different copies of a bin, so that they do not wait for each other's additions.
    copy_bits = 2 if node.row_count >= 16 * last_bin else 0
    _fill_histogram(workspace, node, keys, first_key - (2 << shift), shift, last_bin, copy_bits)
    sums = workspace.sums
    for lane in range(node.lane_count):
        sums[_LEFT, lane] = sums[_MISSING, lane] = 0
    best = Split(-np.inf, 0, False, shift)
    for bin_index in range(last_bin + 1):
        if not _move_bin(workspace, node, bin_index << copy_bits, 1 << copy_bits, _LEFT if bin_index else _MISSING):
            continue
        max_left_key = first_key + (bin_index - 1 << shift) - 1 if bin_index < last_bin else 1 << 31
        for missing_left in range(0 if bin_index == 0 else 2 if sums[_MISSING, COUNT] else 1):
            score = _score_split(sums, node, missing_left)
            if score > best.score:
                is_right_larger = 2 * sums[_LEFT, COUNT] < node.row_count
                best = Split(score, max_left_key, not missing_left if sums[_MISSING, COUNT] else is_right_larger, shift)
    return best


@inline
def _fill_histogram(
    workspace: Workspace, node: Node, keys: np.ndarray, origin: int, shift: int, last_bin: int, copy_bits: int
) -> None:
    slots, statistics, histogram = workspace.slots, workspace.statistics, workspace.histogram
    copy_mask = (1 << copy_bits) - 1
    for position in range(node.row_count):  # The casts let the loop use vectors of int32.
        bin_index = np.int32(np.int32(keys[position] - origin) >> (shift & 31))
        bin_index = min(max(bin_index, np.int32(1)), np.int32(last_bin))
        bin_index = np.int32(0) if keys[position] == MISSING_RANK else bin_index
        slots[position] = np.int32(bin_index * (copy_mask + 1)) | np.int32(np.int32(position) & copy_mask)
    for lane in range(0, statistics.shape[1], BLOCK_LANES):
        for position in range(node.row_count):
            add_block(histogram, slots[position], statistics, position, lane)
    for position in range(node.row_count if len(workspace.class_lanes) else 0):
        histogram[slots[position], workspace.class_lanes[position]] += statistics[position, WEIGHT]


@inline
def _move_bin(workspace: Workspace, node: Node, first_slot: int, copy_count: int, destination: int) -> bool:
    """Add the copies of a bin to a row of `sums` and clear them. Return whether the bin had any row."""
    histogram, has_rows = workspace.histogram, False
    for slot in range(np.uint64(first_slot), np.uint64(first_slot + copy_count)):
        if histogram[slot, COUNT]:
            has_rows = True
            for block in range((node.lane_count + BLOCK_LANES - 1) // BLOCK_LANES):
                add_block(workspace.sums, destination, histogram, slot, BLOCK_LANES * block)
                for lane in range(BLOCK_LANES):
                    histogram[slot, np.uint64(BLOCK_LANES * block + lane)] = 0
    return has_rows


@inline
def _score_split(sums: np.ndarray, node: Node, missing_left: int) -> float:
    left_count = sums[_LEFT, COUNT] + missing_left * sums[_MISSING, COUNT]
    left_weight = sums[_LEFT, WEIGHT] + missing_left * sums[_MISSING, WEIGHT]
    right_weight = sums[_TOTAL, WEIGHT] - left_weight
    if min(left_count, node.row_count - left_count) < node.min_leaf or right_weight <= 0:
        return -np.inf
    left_squares = right_squares = 0.0
    for lane in range(np.uint64(FIRST_OUTPUT), np.uint64(node.lane_count)):
        left_sum = sums[_LEFT, lane] + missing_left * sums[_MISSING, lane]
        left_squares += left_sum**2
        right_squares += (sums[_TOTAL, lane] - left_sum) ** 2
    return left_squares / (left_weight + node.l2_penalty) + right_squares / (right_weight + node.l2_penalty)
