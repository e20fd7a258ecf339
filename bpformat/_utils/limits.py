"""Format limits. Writers reject input that exceeds them, and readers reject files that declare larger values."""

MAX_DEPTH = 64
MAX_TREES = 65_536
MAX_COLUMNS = 1 << 20
MAX_NODES = 1 << 28
MAX_MANIFEST_BYTES = 1 << 26
MAX_UNPACKED_BYTES = 1 << 31  # Per compressed stream.

_RATIO_EXEMPT_BYTES = 1 << 21
_MAX_COMPRESSION_RATIO = 32


def compute_min_packed_bytes(unpacked_size: int) -> int:
    """Return the minimum stored size of a record. This bounds memory: each unpacked byte can become an object."""
    return max(0, unpacked_size - _RATIO_EXEMPT_BYTES) // _MAX_COMPRESSION_RATIO
