"""Size-limited, deflated msgpack: the encoding of the manifest and of records stored in sections."""

import zlib
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from bpformat._utils import limits
from bpformat.container.section import ALLOWED_BLOCK_BITS, Section
from bpformat.errors import CorruptFileError, InputError
from bpformat.typing import Record

Buffer = bytes | bytearray | memoryview | np.ndarray

_SECTION_EXTENSION_CODE = 1
_RAW_DEFLATE = -15
_SIZE_PREFIX_BYTES = 4
_EMPTY_BLOCK = b"\0\0\0\xff\xff"


def pack_record(record: object) -> bytes:
    """Serialize nested dicts, lists, strings, bytes, numbers, booleans and None for storage in a section."""
    return _pack(record, limits.MAX_UNPACKED_BYTES, _convert_numpy_scalar)


def unpack_record(data: Buffer) -> Any:
    """Deserialize the output of `pack_record`. Tuples become lists."""
    return _unpack(data, limits.MAX_UNPACKED_BYTES, _reject_extension)


def pack_manifest(manifest: Record) -> bytes:
    def write_section(value: object) -> object:
        if not isinstance(value, Section):
            return _convert_numpy_scalar(value)
        fields = value.offset, value.length, value.block_bits, value.checksum
        return msgpack.ExtType(_SECTION_EXTENSION_CODE, msgpack.packb(fields))

    return _pack(manifest, limits.MAX_MANIFEST_BYTES, write_section)


def unpack_manifest(data: Buffer) -> tuple[Record, set[Section]]:
    """Deserialize a manifest, and return it with the sections that it references."""
    sections = set()

    def read_section(code: int, payload: bytes) -> Section:
        if code != _SECTION_EXTENSION_CODE:
            _reject_extension(code, payload)
        fields = msgpack.unpackb(payload, max_array_len=4, max_map_len=0)
        if not isinstance(fields, list) or not all(type(field) is int and field >= 0 for field in fields):
            raise ValueError("a section reference must be a list of integers >= 0")
        section = Section(*fields)
        if section.block_bits not in ALLOWED_BLOCK_BITS:
            raise ValueError(f"section block size 2**{section.block_bits} is out of range")
        sections.add(section)
        return section

    manifest = _unpack(data, limits.MAX_MANIFEST_BYTES, read_section)
    if not isinstance(manifest, dict):
        raise CorruptFileError(f"the manifest must be a map, got {type(manifest).__name__}")
    return manifest, sections


def pad_deflate_stream(deflated: bytes, unpacked_size: int) -> bytes:
    """Prepend empty blocks to a raw deflate stream until it has at least `compute_min_packed_bytes` bytes."""
    missing_bytes = max(0, limits.compute_min_packed_bytes(unpacked_size) - len(deflated))
    return _EMPTY_BLOCK * -(-missing_bytes // len(_EMPTY_BLOCK)) + deflated


def _pack(record: object, limit: int, convert: Callable[[object], object]) -> bytes:
    try:
        serialized = msgpack.packb(record, default=convert)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"A value cannot be stored ({error}); use str, 64-bit numbers, list and dict.") from None
    if len(serialized) > limit:
        raise InputError(f"A record of {len(serialized)} bytes exceeds the limit of {limit} bytes; store less data.")
    level = 9 if len(serialized) < 1 << 16 else 6  # Level 9 can be very slow on long input.
    deflated = pad_deflate_stream(zlib.compress(serialized, level, _RAW_DEFLATE), len(serialized))
    return len(serialized).to_bytes(_SIZE_PREFIX_BYTES, "little") + deflated


def _unpack(data: Buffer, limit: int, read_extension: Callable[[int, bytes], object]) -> Any:
    try:
        serialized = _inflate(data.data if isinstance(data, np.ndarray) else memoryview(data), limit)
        # Validate the structure first: msgpack allocates a list at its declared length before reading the items.
        unpacker = msgpack.Unpacker(max_buffer_size=len(serialized))
        unpacker.feed(serialized)
        unpacker.skip()
        del unpacker
        return msgpack.unpackb(serialized, ext_hook=read_extension, strict_map_key=False)
    except (zlib.error, msgpack.UnpackException, TypeError, ValueError) as error:
        raise CorruptFileError(f"a packed record cannot be read ({str(error) or type(error).__name__})") from None


def _inflate(data: memoryview, limit: int) -> bytes:
    size = int.from_bytes(data[:_SIZE_PREFIX_BYTES], "little")
    if size > limit:
        raise ValueError(f"declared size {size} exceeds the limit of {limit} bytes")
    if len(data) < limits.compute_min_packed_bytes(size):
        raise ValueError(f"declared size {size} exceeds the limit for {len(data)} compressed bytes")
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    serialized = inflater.decompress(data[_SIZE_PREFIX_BYTES:], size + 1)
    if len(serialized) != size or not inflater.eof or inflater.unused_data:
        raise ValueError(f"the stream does not inflate to its declared size of {size} bytes")
    return serialized


def _convert_numpy_scalar(value: object) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    raise TypeError(f"{type(value).__name__} {value!r:.40}")


def _reject_extension(code: int, payload: bytes) -> None:
    raise ValueError(f"unknown msgpack extension type {code}")
