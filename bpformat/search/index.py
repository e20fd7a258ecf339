"""The search index: deduplicated codes, clustered by similarity, with a bounding box for each cluster.

A *slot* holds one distinct code. A *group* is 64 consecutive slots, and a *region* is 64 consecutive groups.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import allocate_aligned, lengths_to_offsets, make_read_only, split_range
from bpformat._utils.parallel import run_parallel
from bpformat.typing import Codes

LANES = 64
MAX_ROWS = 1 << 24
AND_MASK, OR_MASK, MAJORITY = range(3)


class ZoneMap(NamedTuple):
    """The minimum row key of each slot, and the range of these in each group: uint32[group or region, lane]."""

    slot_keys: np.ndarray
    """0 for an empty slot."""
    group_minima: np.ndarray
    group_maxima: np.ndarray


@dataclass(frozen=True, eq=False)
class SlotRows:
    """The rows that have each slot's code: `rows[offsets[slot]:offsets[slot + 1]]`, in increasing order."""

    offsets: np.ndarray
    rows: np.ndarray
    keys: np.ndarray | None = None
    """For a search by `KeyRanges`, a uint32 >= 1 for each of `rows`. A slot's rows are then ordered by key."""
    hidden_slots: np.ndarray | None = None
    """Slots that a search skips although they have rows."""
    label_cache: dict[int, object] = field(default_factory=dict, init=False, repr=False)
    """The results of `slot_labels.get_slot_labels`."""

    def __post_init__(self) -> None:
        make_read_only(self.offsets)
        make_read_only(self.rows)

    def filter_rows(self, row_mask: np.ndarray) -> "SlotRows":
        """Keep the rows for which `row_mask` is true."""
        is_kept = row_mask.take(self.rows)
        kept_before = np.zeros(len(self.rows) + 1, np.uint32)
        np.cumsum(is_kept, out=kept_before[1:])
        return SlotRows(
            kept_before.take(self.offsets), self.rows[is_kept], None if self.keys is None else self.keys[is_kept]
        )

    def take_ranges(self, starts: np.ndarray, stops: np.ndarray) -> "SlotRows":
        """Return one slot for each range of `rows`."""
        slots, positions = expand_ranges(starts, stops)
        rows = np.sort(slots << 32 | self.rows[positions]).astype(np.uint32)
        return SlotRows(lengths_to_offsets(stops - starts).astype(np.uint32), rows)

    @cached_property
    def zone_map(self) -> ZoneMap:
        assert self.keys is not None
        slots = np.flatnonzero(np.diff(self.offsets))
        slot_keys = np.zeros((-(-(len(self.offsets) - 1) // LANES), LANES), np.uint32)
        slot_keys.flat[slots] = self.keys[self.offsets[slots]]
        minima = slot_keys.min(axis=1, where=slot_keys > 0, initial=np.iinfo(np.uint32).max)
        return ZoneMap(slot_keys, to_blocks(minima), to_blocks(slot_keys.max(axis=1)))

    @cached_property
    def occupancy(self) -> np.ndarray:
        """uint64 bit masks: one per group of its non-empty slots, then one per region of its non-empty groups."""
        flags = np.diff(self.offsets) > 0
        if self.hidden_slots is not None:
            flags[self.hidden_slots] = False
        levels = []
        for _ in range(2):
            levels.append(np.packbits(np.pad(flags, (0, -len(flags) % LANES)), bitorder="little").view("<u8"))
            flags = levels[-1] != 0
        return np.concatenate(levels)


@dataclass(frozen=True, eq=False)
class Index:
    """Codes in blocks of 64 lanes, byte-transposed so that one vector holds the same byte of 64 codes:

        blocks[group, byte, lane]                 the code in slot 64 * group + lane
        boxes[region, :, byte, lane]              the box of group 64 * region + lane
        boxes[region_count + i, :, byte, lane]    the box of region 64 * i + lane

    A box is three codes: the bitwise AND (`AND_MASK`), OR (`OR_MASK`) and majority (`MAJORITY`, its center) of the
    codes that it covers. Lanes past the end repeat the last lane.
    """

    blocks: np.ndarray
    slot_rows: SlotRows
    boxes: np.ndarray
    bias_cache: dict[str, object] = field(default_factory=dict)
    """The results of `biases.get_biases`, by metric name."""

    def __post_init__(self) -> None:
        make_read_only(self.blocks)
        make_read_only(self.boxes)

    @property
    def slot_count(self) -> int:
        return len(self.slot_rows.offsets) - 1

    @property
    def region_count(self) -> int:
        return -(-len(self.blocks) // LANES)

    @cached_property
    def row_slots(self) -> np.ndarray:
        """The slot of each row: the inverse of `slot_rows`."""
        slots = np.empty(len(self.slot_rows.rows), np.uint32)
        rows_per_slot = np.diff(self.slot_rows.offsets)
        slots[self.slot_rows.rows] = np.repeat(np.arange(self.slot_count, dtype=np.uint32), rows_per_slot)
        return slots

    def take_row_codes(self, row_indices: np.ndarray | slice) -> Codes:
        return self.take_slot_codes(self.row_slots[row_indices])

    def take_slot_codes(self, slots: np.ndarray) -> Codes:
        return self.blocks[slots // LANES, :, slots % LANES]


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of every element of some half-open ranges."""
    range_indices = np.repeat(np.arange(len(starts)), stops - starts)
    return range_indices, np.arange(len(range_indices)) + (stops - np.cumsum(stops - starts))[range_indices]


def to_blocks(values: np.ndarray) -> np.ndarray:
    """Transpose [count, ...] to [blocks, ..., LANES], padding the last block with the last value."""
    full_blocks, remainder = divmod(len(values), LANES)
    blocks = allocate_aligned((full_blocks + (remainder > 0), *values.shape[1:], LANES), values.dtype)
    by_lane = np.moveaxis(blocks, -1, 1)
    by_lane[:full_blocks] = values[: full_blocks * LANES].reshape(full_blocks, LANES, *values.shape[1:])
    if remainder:
        by_lane[full_blocks, :remainder], by_lane[full_blocks, remainder:] = values[-remainder:], values[-1]
    return blocks


def count_boxes(slot_count: int) -> int:
    """Return the length of `Index.boxes`."""
    return -(-slot_count // LANES**2) + -(-slot_count // LANES**3)


def compute_boxes(blocks: np.ndarray, threads: int | None = None) -> np.ndarray:
    """Compute `Index.boxes` from `Index.blocks`."""
    unblocked_boxes = np.empty((len(blocks), 3, blocks.shape[1]), np.uint8)

    def reduce_groups(groups: slice) -> None:
        unblocked_boxes[groups] = _reduce_lanes(blocks[groups], blocks[groups], blocks[groups])

    run_parallel(reduce_groups, split_range(len(blocks), 1 + (1 << 12) // blocks.shape[1]), threads)
    group_boxes = to_blocks(unblocked_boxes)
    region_boxes = to_blocks(_reduce_lanes(group_boxes[:, AND_MASK], group_boxes[:, OR_MASK], group_boxes[:, MAJORITY]))
    boxes = allocate_aligned((len(group_boxes) + len(region_boxes), *group_boxes.shape[1:]), np.uint8)
    return np.concatenate([group_boxes, region_boxes], out=boxes)


def _reduce_lanes(and_masks: np.ndarray, or_masks: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Reduce the lanes of each block to one box."""
    majority = np.zeros(centers.shape[:2], np.uint8)
    for bit in range(8):
        one_counts = np.bitwise_count(np.packbits(centers & np.uint8(1 << bit)).view(np.uint64)).reshape(majority.shape)
        majority |= (one_counts > LANES // 2).astype(np.uint8) << bit
    return np.stack([np.bitwise_and.reduce(and_masks, 2), np.bitwise_or.reduce(or_masks, 2), majority], axis=1)
