"""The id lookup of `spec/mapped.md`: a hash table that excludes an id from a segment by reading one small bucket."""

import zlib

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bpformat._utils.arrays import make_read_only
from bpformat._utils.jit import bare_kernel
from bpformat.errors import check_integrity
from bpformat.tables.arrays import get_text_buffers, get_values, is_text

_FNV_OFFSET_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def compute_sorted_hashes(ids: pa.Array) -> NDArray[np.uint64]:
    """Hash `ids` and sort the hashes. The hash of a number does not depend on the width of its type."""
    if is_text(ids.type):
        offsets, text = get_text_buffers(ids)
        hashes = np.empty(len(ids), np.uint64)
        _hash_strings(np.subtract(offsets, offsets[0], dtype=np.int64), make_read_only(text), hashes)
    elif pa.types.is_floating(ids.type):
        hashes = (get_values(ids).astype(np.float64) + 0.0).view(np.uint64)  # Adding 0.0 converts -0.0 to 0.0.
    else:
        hashes = get_values(ids).astype(np.int64).view(np.uint64)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(multiplier)
    hashes.sort()
    return hashes


def build_lookup(ids: pa.Array) -> dict[str, NDArray[np.uint32]]:
    """Return the arrays "buckets" (the end offset and the checksum of each bucket) and "tags"."""
    bucket_bits = _compute_bucket_bits(len(ids))
    buckets, tags = _split_hashes(compute_sorted_hashes(ids), bucket_bits)
    ends = np.cumsum(np.bincount(buckets, minlength=1 << bucket_bits))
    checksums = [zlib.crc32(bucket_tags.data) for bucket_tags in np.split(tags, ends[:-1])]
    return {"buckets": np.stack([ends, checksums], axis=1).astype("<u4"), "tags": tags}


def may_contain_any(
    bucket_table: NDArray[np.uint32], unverified_tags: NDArray[np.uint32], sorted_hashes: NDArray[np.uint64]
) -> bool:
    """Return False only if no id in the lookup has one of the hashes. Only the buckets that are read are verified."""
    bucket_bits = _compute_bucket_bits(len(unverified_tags))
    ends, checksums = bucket_table.reshape(1 << bucket_bits, 2).T
    buckets, tags = _split_hashes(sorted_hashes, bucket_bits)
    distinct_buckets, starts = np.unique(buckets, return_index=True)
    for bucket, query_tags in zip(distinct_buckets.tolist(), np.split(tags, starts[1:]), strict=False):
        stored_tags = unverified_tags[ends[bucket - 1] if bucket else 0 : ends[bucket]]
        check_integrity(zlib.crc32(stored_tags.data) == checksums[bucket], "checksum mismatch in an id lookup bucket")
        if (stored_tags.searchsorted(query_tags) != stored_tags.searchsorted(query_tags, "right")).any():
            return True
    return False


def _compute_bucket_bits(row_count: int) -> int:
    return (row_count >> 9).bit_length()


def _split_hashes(hashes: NDArray[np.uint64], bucket_bits: int) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """Return the bucket (the highest `bucket_bits` bits) and the tag (the next 32 bits) of each hash."""
    prefixes = hashes >> np.uint64(32 - bucket_bits)
    return (prefixes >> np.uint64(32)).view(np.int64), prefixes.astype("<u4")


@bare_kernel
def _hash_strings(offsets: np.ndarray, text: np.ndarray, hashes: np.ndarray) -> None:
    """Write the 64-bit FNV-1a hash of each string to `hashes`."""
    for row in range(len(hashes)):
        state = _FNV_OFFSET_BASIS
        for offset in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(text[offset])) * _FNV_PRIME
        hashes[row] = state
