"""LZMA2 compression of the text in a section of columns."""

import lzma

from bpformat._utils import limits
from bpformat.errors import CorruptFileError, InputError, check_integrity

_FILTERS = [{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 22, "pb": 0}]


def validate_text_size(size: int) -> None:
    """Raise `InputError` if `size` bytes of text do not fit in one chunk."""
    if size > limits.MAX_UNPACKED_BYTES:
        raise InputError(
            f"A chunk has {size} bytes of text, which exceeds the archive limit of {limits.MAX_UNPACKED_BYTES}; "
            "keep less text, or use the mapped layout."
        )


def compress_text(text: bytes) -> bytes:
    validate_text_size(len(text))
    return lzma.compress(text, lzma.FORMAT_RAW, filters=_FILTERS)


def measure_text(data: bytes) -> tuple[int, int]:
    """Return the compressed and uncompressed size of the LZMA2 stream that starts `data`, from its chunk headers."""
    offset = size = 0
    while offset < len(data) and (control := data[offset]):
        chunk_size = int.from_bytes(data[offset + 1 : offset + 3], "big") + 1
        if control < 0x80:  # An uncompressed chunk.
            size += chunk_size
            offset += 3 + chunk_size
        else:
            compressed_size = int.from_bytes(data[offset + 3 : offset + 5], "big") + 1
            size += chunk_size + ((control & 0x1F) << 16)
            offset += 5 + (control >= 0xC0) + compressed_size
    check_integrity(offset < len(data), "an LZMA2 stream has no end marker")
    check_integrity(
        size <= limits.MAX_UNPACKED_BYTES,
        f"a chunk declares {size} bytes of text, which exceeds the limit of {limits.MAX_UNPACKED_BYTES}",
    )
    return offset + 1, size


def decompress_text(data: bytes, size: int) -> bytes:
    """Decompress an LZMA2 stream that must produce exactly `size` bytes."""
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_FILTERS)
    try:
        text = decompressor.decompress(data, size + 1)
    except lzma.LZMAError as error:
        raise CorruptFileError(f"an LZMA2 stream cannot be decompressed ({error})") from None
    check_integrity(decompressor.eof and len(text) == size, f"an LZMA2 stream does not end after {size} bytes of text")
    return text
