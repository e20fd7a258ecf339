"""Index construction: deduplicate the codes, then order them so that each block of 64 holds similar codes."""

from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.intrinsics import count_ones
from bpformat._utils.jit import bare_kernel, inline
from bpformat._utils.parallel import map_parallel, run_parallel
from bpformat.search.index import LANES, Index, SlotRows, compute_boxes, to_blocks
from bpformat.typing import Codes

_SAMPLE_SIZE = 128  # The number of codes from which a range's two means are estimated. Its counts fit in a byte.
_KMEANS_ITERATIONS = 3
_LARGE_RANGE_SLOTS, _LARGE_RANGE_ITERATIONS = 1024, 8  # Such splits are few, and affect many groups.
_WEIGHT_BITS = 2
_MAX_WEIGHT = (1 << _WEIGHT_BITS) - 1
_SLOTS_PER_TASK = 1 << 15
_STACK_SIZE = 512
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BITS = np.uint64(0x0101010101010101)


class _Scratch(NamedTuple):
    bit_counts: np.ndarray
    """uint64[cluster, word, bit]: for each byte of the word, the number of sampled codes that have that bit."""
    byte_counts: np.ndarray
    """The same memory, as uint8[cluster, counter]."""
    differences: np.ndarray
    weights: np.ndarray
    """uint64[word, plane]: the normal of the splitting hyperplane, as the signs and then the bits of the magnitudes."""
    margins: np.ndarray
    histogram: np.ndarray
    stop_stack: np.ndarray


def build_index(codes: Codes, threads: int | None = None) -> Index:
    """Build the index of 1 to `MAX_ROWS` codes. The result does not depend on `threads`."""
    row_count, code_bytes = codes.shape
    words = np.zeros((row_count, -(-code_bytes // 8)), "<u8")
    words.view(np.uint8)[:, :code_bytes] = codes
    row_code_ids = np.empty(row_count, np.uint32)
    slot_count = _deduplicate_codes(words, np.zeros(2 << row_count.bit_length(), np.uint32), row_code_ids)
    code_ids = np.arange(slot_count, dtype=np.uint32)
    _cluster_codes(words, code_ids, threads)
    blocks = to_blocks(words.view(np.uint8)[:slot_count, :code_bytes])
    del words

    code_slots = np.empty(slot_count, np.int64)
    code_slots[code_ids] = np.arange(slot_count)
    row_slots = code_slots[row_code_ids]
    offsets = lengths_to_offsets(np.bincount(row_slots)).astype(np.uint32)
    rows_by_slot = np.sort(row_slots << 32 | np.arange(row_count)).astype(np.uint32)
    return Index(blocks, SlotRows(offsets, rows_by_slot), compute_boxes(blocks, threads))


def _cluster_codes(words: np.ndarray, code_ids: np.ndarray, threads: int | None) -> None:
    """Reorder `words` and `code_ids` together, in place, by recursive bisection."""
    word_count = words.shape[1]

    def bisect_range(slots: range, max_length: int) -> int:
        start, stop = slots.start, slots.stop
        bit_counts = np.empty((2, word_count, 8), np.uint64)
        scratch = _Scratch(
            bit_counts=bit_counts,
            byte_counts=bit_counts.view(np.uint8).reshape(2, -1),
            differences=np.empty(64 * word_count, np.int32),
            weights=np.empty((word_count, 1 + _WEIGHT_BITS), np.uint64),
            margins=np.empty(len(slots), np.int32),
            histogram=np.zeros(64 * word_count * _MAX_WEIGHT + 1, np.int32),
            stop_stack=np.empty(_STACK_SIZE, np.int64),
        )
        return start + _bisect_recursively(words[start:stop], code_ids[start:stop], max_length, scratch)

    # Large ranges are bisected one level at a time, until each is small enough to be one task.
    large_ranges, small_ranges = [range(len(code_ids))], []
    while large_ranges:
        small_ranges += [slots for slots in large_ranges if len(slots) <= _SLOTS_PER_TASK]
        parents = [slots for slots in large_ranges if len(slots) > _SLOTS_PER_TASK]
        middles = list(map_parallel(lambda slots: bisect_range(slots, len(slots) - 1), parents, threads))
        large_ranges = []
        for parent, middle in zip(parents, middles, strict=True):
            large_ranges += [range(parent.start, middle), range(middle, parent.stop)]
    run_parallel(lambda slots: bisect_range(slots, LANES), small_ranges, threads)


@bare_kernel
def _deduplicate_codes(words: np.ndarray, hash_table: np.ndarray, row_code_ids: np.ndarray) -> int:
    """Move the distinct codes to the front of `words` and return their count. `hash_table` holds code ids plus 1."""
    count, word_count, mask = 0, words.shape[1], len(hash_table) - 1
    for row in range(len(words)):
        code_hash = np.uint64(0)
        for word in range(word_count):
            code_hash = (code_hash ^ words[row, word]) * _HASH_MULTIPLIER
            code_hash ^= code_hash >> np.uint64(29)
        bucket = np.int64((code_hash * _HASH_MULTIPLIER) >> np.uint64(32)) & mask
        while hash_table[bucket] and _compute_hamming(words, hash_table[bucket] - 1, row):
            bucket = (bucket + 1) & mask
        if not hash_table[bucket]:
            for word in range(word_count):
                words[count, word] = words[row, word]
            count += 1
            hash_table[bucket] = count
        row_code_ids[row] = hash_table[bucket] - 1
    return count


@bare_kernel
def _bisect_recursively(words: np.ndarray, code_ids: np.ndarray, max_length: int, scratch: _Scratch) -> int:
    """Split by 2-means until no range is longer than `max_length`. Return the index of the last split."""
    start, top, middle, stop_stack = 0, 0, 0, scratch.stop_stack
    stop_stack[0] = len(words)
    while top >= 0:
        stop = stop_stack[top]
        if stop - start <= max_length:
            start, top = stop, top - 1
            continue
        threshold = _fit_hyperplane(words, start, stop, scratch)
        middle = _partition_codes(words, code_ids, start, stop, threshold, scratch)
        top += 1
        stop_stack[top] = middle
    return middle


@inline
def _fit_hyperplane(words: np.ndarray, start: int, stop: int, scratch: _Scratch) -> int:
    """Run 2-means on a sample, from two distant codes. Set the weights, and return the margin between the clusters."""
    step, bit_counts, margins = -((start - stop) // _SAMPLE_SIZE), scratch.bit_counts, scratch.margins
    first_row = second_row = start
    for _ in range(2):
        first_row, max_distance = second_row, -1
        for row in range(start, stop, step):
            distance = _compute_hamming(words, row, first_row)
            if distance > max_distance:
                second_row, max_distance = row, distance
    for row in range(start, stop, step):
        margins[row] = _compute_hamming(words, row, first_row) - _compute_hamming(words, row, second_row)
    threshold = 0
    for _ in range(_LARGE_RANGE_ITERATIONS if stop - start > _LARGE_RANGE_SLOTS else _KMEANS_ITERATIONS):
        for index in range(len(scratch.differences)):
            scratch.byte_counts[0, index] = scratch.byte_counts[1, index] = 0
        first_size = second_size = 0
        for row in range(start, stop, step):
            cluster = margins[row] = margins[row] > threshold
            first_size, second_size = first_size + (not cluster), second_size + cluster
            for word in range(words.shape[1]):
                bits = words[row, word]
                for bit in range(8):  # Each byte of a word is the counter of one bit.
                    bit_counts[np.uint64(cluster), word, bit] += bits >> np.uint64(bit) & _LOW_BITS
        _set_weights(scratch, first_size, second_size)
        total = 0
        for row in range(start, stop, step):
            margin = _compute_margin(words, row, scratch.weights)
            total, margins[row] = total + margin * (first_size if margins[row] else second_size), margin
        threshold = total // max(1, 2 * first_size * second_size)  # Halfway between the clusters' mean margins.
    return threshold


@inline
def _set_weights(scratch: _Scratch, first_size: int, second_size: int) -> None:
    """Quantize the difference between the clusters' means."""
    bit_counts, weights, differences = scratch.bit_counts, scratch.weights, scratch.differences
    max_difference = 1
    for index in range(len(differences)):
        difference = scratch.byte_counts[1, index] * first_size - scratch.byte_counts[0, index] * second_size
        differences[index], max_difference = difference, max(max_difference, abs(difference))
    scale = np.float32(_MAX_WEIGHT / max_difference)
    for index in range(len(differences)):
        magnitude = np.int32(np.float32(abs(differences[index])) * scale + np.float32(0.5))
        scratch.byte_counts[0, index] = magnitude << 1 | (differences[index] < 0)
    for word in range(len(weights)):
        for plane in range(1 + _WEIGHT_BITS):
            bits = np.uint64(0)
            for bit in range(8):
                bits |= (bit_counts[0, word, bit] >> np.uint64(plane) & _LOW_BITS) << np.uint64(bit)
            weights[word, plane] = bits


@inline
def _partition_codes(
    words: np.ndarray, code_ids: np.ndarray, start: int, stop: int, threshold: int, scratch: _Scratch
) -> int:
    """Move the codes of the first cluster to the front. The split is on a block boundary, with bounded imbalance."""
    margins, histogram = scratch.margins, scratch.histogram
    nearer_count, min_margin, max_margin = 0, len(histogram), 0
    for row in range(start, stop):
        margin = margins[row] = _compute_margin(words, row, scratch.weights)
        histogram[np.uint64(margin)] += 1
        nearer_count += margin <= threshold
        min_margin, max_margin = min(min_margin, margin), max(max_margin, margin)
    unit = LANES * LANES if stop - start > LANES * LANES else LANES
    unit_count = (stop - start + unit - 1) // unit
    min_units = max(1, unit_count // 16)
    middle = start + unit * min(max((nearer_count + unit // 2) // unit, min_units), unit_count - min_units)

    pivot, tie_quota = min_margin, middle - start  # `tie_quota` of the codes whose margin is `pivot` go to the front.
    while histogram[pivot] < tie_quota:
        tie_quota -= histogram[pivot]
        pivot += 1
    for margin in range(min_margin, max_margin + 1):
        histogram[margin] = 0
    for row in range(start, stop):  # Replace each margin by whether the code goes to the front.
        uses_quota = (margins[row] == pivot) & (tie_quota > 0)
        tie_quota -= uses_quota
        margins[row] = (margins[row] < pivot) | uses_quota
    other = middle
    for row in range(start, middle):
        if not margins[row]:
            while not margins[other]:
                other += 1
            code_ids[row], code_ids[other] = code_ids[other], code_ids[row]
            for word in range(words.shape[1]):
                words[row, word], words[other, word] = words[other, word], words[row, word]
            other += 1
    return middle


@inline
def _compute_margin(words: np.ndarray, row: int, weights: np.ndarray) -> int:
    """Return the total weight of the bits in which a code is like the second cluster."""
    margin = 0
    for word in range(words.shape[1]):
        bits = words[np.uint64(row), word] ^ weights[word, 0]
        for plane in range(_WEIGHT_BITS):
            margin += count_ones(bits & weights[word, plane + 1]) << plane
    return margin


@inline
def _compute_hamming(words: np.ndarray, left_row: int, right_row: int) -> int:
    distance = 0
    for word in range(words.shape[1]):
        distance += count_ones(words[np.uint64(left_row), word] ^ words[np.uint64(right_row), word])
    return distance
