"""A copy of an index's codes as bit planes, which makes Hamming scans of many codes faster.

A plane has one bit position of 256 or 512 codes. A query reads only the planes in which it differs from the center,
the majority of all codes. If there are `n` of those, and a code *mismatches* the query in `m` of them, then

    distance = (the code's distance to the center) - n + 2 * m

`m` only grows during a scan, which therefore stops as soon as every code in a block is beyond the query's limit.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bpformat._utils.arrays import allocate_aligned, split_range
from bpformat._utils.parallel import run_parallel
from bpformat.search.index import LANES, MAJORITY, Index
from bpformat.search.plane_simd import PLANE_WORDS, SUM_PLANES

_MAX_CACHE_BYTES = 1 << 28
"""For all indexes of this process together. The planes are private memory, unlike a mapped file."""
_MAX_CODE_BYTES = 512  # Longer codes rarely fit in `SUM_PLANES`. A plane's offset in its block must fit in a uint16.
_MIN_GROUPS = 33  # A smaller index gains little, and its kernel compiles faster without planes.
_BYTES_PER_TASK = 1 << 18


class BitPlanes(NamedTuple):
    blocks: np.ndarray
    """uint64[block, plane, group], for `PLANE_WORDS` groups each. Plane `8 * byte + bit` is set for the codes that
    equal the center. A plane of zeros follows, and then the distances to the center, from the least significant bit."""
    center: np.ndarray


NO_PLANES = BitPlanes(np.zeros((0, 0, 0), np.uint64), np.zeros(0, np.uint8))
_cache = WeakKeyDictionary[Index, BitPlanes]()


def supports_planes(index: Index) -> bool:
    group_count, code_bytes, _ = index.blocks.shape
    return bool(group_count >= _MIN_GROUPS and code_bytes <= _MAX_CODE_BYTES)


def load_planes(index: Index, threads: int | None) -> BitPlanes:
    """Return the planes of a supported index, building them on first use, or `NO_PLANES` if they do not fit."""
    if index not in _cache:
        byte_count = index.blocks.nbytes + sum(planes.blocks.nbytes for planes in _cache.values())
        _cache[index] = _build_planes(index, threads) if byte_count <= _MAX_CACHE_BYTES else NO_PLANES
    return _cache[index]


def _build_planes(index: Index, threads: int | None) -> BitPlanes:
    group_count, code_bytes, _ = index.blocks.shape
    group_centers = index.boxes[: index.region_count, MAJORITY].transpose(0, 2, 1).reshape(-1, code_bytes)
    center = np.packbits(np.unpackbits(group_centers[:group_count], axis=1).mean(axis=0) > 0.5)
    shape = -(-group_count // PLANE_WORDS), 8 * code_bytes + 1 + SUM_PLANES, PLANE_WORDS
    blocks, max_distances = allocate_aligned(shape, np.uint64), list[int]()

    def fill_blocks(block_range: slice) -> None:
        groups = np.arange(block_range.start * PLANE_WORDS, block_range.stop * PLANE_WORDS)
        differences = index.blocks.take(groups, axis=0, mode="clip") ^ np.repeat(center[:, None], LANES, axis=1)
        distances = np.bitwise_count(differences).sum(axis=1, dtype=np.uint16)
        max_distances.append(distances.max())
        planes = np.zeros((len(groups), shape[1]), np.uint64)
        for bit in range(8):
            planes[:, bit : 8 * code_bytes : 8] = ~_pack_lanes(differences & 1 << bit)
        for bit in range(SUM_PLANES):
            planes[:, bit - SUM_PLANES] = _pack_lanes(distances & 1 << bit != 0)
        blocks[block_range] = planes.reshape(-1, PLANE_WORDS, shape[1]).transpose(0, 2, 1)

    run_parallel(fill_blocks, split_range(len(blocks), 1 + _BYTES_PER_TASK // blocks[0].nbytes), threads)
    return NO_PLANES if max(max_distances) >> SUM_PLANES else BitPlanes(blocks, center)


def _pack_lanes(flags: np.ndarray) -> np.ndarray:
    """Convert the last axis, of length `LANES`, to one uint64."""
    return np.packbits(flags, bitorder="little").view("<u8").reshape(flags.shape[:-1])
