"""Fixed-point logarithms, in which products of columns are linear (`spec/values.md`, section 3)."""

import numpy as np

from bpformat._utils.intrinsics import get_bit_length
from bpformat._utils.jit import bare_kernel, inline


@inline
def compute_log(number: int) -> int:
    """Return about `65536 * log2(8 * number)`, or 0 if `number` is not positive."""
    if number <= 0:
        return 0
    exponent = get_bit_length(number) - 1
    fraction = (number << (62 - exponent) >> 46) - 65536
    correction = 28709 - (fraction * (15512 - (fraction * 5263 >> 16)) >> 16)
    return ((exponent + 3) << 16) + fraction + (fraction * (65536 - fraction) * correction >> 32)


@inline
def compute_exp(log: int) -> int:
    """Return about `2 ** (log / 65536)`, with `log` clipped to the range in which that fits."""
    log = min(max(log, 0), 60 << 16)
    exponent, fraction = log >> 16, log & 65535
    correction = 20120 + (fraction * (4288 + (fraction * 897 >> 16)) >> 16)
    mantissa = 65536 + fraction - (fraction * (65536 - fraction) * correction >> 32)
    return mantissa << 44 >> (60 - exponent)


@bare_kernel
def replace_with_logs(numbers: np.ndarray) -> None:
    for index in range(len(numbers)):
        numbers[index] = compute_log(numbers[index])
