"""archive.md, section 3: floats stored as integers."""

import math
import struct
from fractions import Fraction

from .streams import wrap

STRUCT_FORMATS = {32: "<f", 64: "<d"}
BINARY_ENCODING = 90


def get_radix(encoding: int) -> int:
    return 2 if encoding == BINARY_ENCODING else 10


def decode_float(integer: int, encoding: int, bit_width: int = 64) -> float:
    struct_format = STRUCT_FORMATS[bit_width]
    if encoding == BINARY_ENCODING:
        integer = wrap(integer, bit_width)
        bits = abs(integer) | (integer < 0) << (bit_width - 1)
        return struct.unpack(struct_format, bits.to_bytes(bit_width // 8, "little"))[0]
    if abs(integer) == 10**18:
        return math.copysign(math.inf, integer)
    exact_value = (integer + Fraction(encoding % 2, 2)) * Fraction(10) ** (22 - encoding // 2)
    return struct.unpack(struct_format, struct.pack(struct_format, exact_value))[0]


def encode_binary_float(value: float, bit_width: int) -> int:
    """Return the integer that represents `value` in `BINARY_ENCODING`."""
    magnitude = int.from_bytes(struct.pack(STRUCT_FORMATS[bit_width], abs(value)), "little")
    return magnitude if math.copysign(1, value) > 0 else -magnitude or -(2 ** (bit_width - 1))
