"""The binary arithmetic coder and its context-mixing model (`spec/archive.md`, sections 2 and 3).

Every `code_*` function in this package both encodes and decodes. It takes the value to encode, which is ignored when
decoding, and returns the value that was encoded or decoded.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError
from threading import Event

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat._utils.intrinsics import clip_lanes, gather_lanes, get_bit_length, scatter_lanes, sum_lanes
from bpformat._utils.jit import inline
from bpformat.errors import check_integrity

type Contexts = tuple[int, int, int, int, int, int, int, int]

_LOW, _HIGH, _VALUE, _POSITION, _IS_DECODING = range(5)
_WINDOW_BYTES = 6
_TOP_BYTE_SHIFT = 8 * (_WINDOW_BYTES - 1)
_LOW_BYTES_MASK = (1 << _TOP_BYTE_SHIFT) - 1
_MAX_BYTES_PER_BIT = 3
_BITS_PER_CALL = 1 << 21
MAX_LOGIT = 2900


def _build_logistic_table() -> np.ndarray:
    """Tabulate the logistic function, from logits in units of 1/256 to probabilities in units of 1/65,536."""
    odds, upper_half = 1 << 32, []
    for _ in range(MAX_LOGIT + 1):
        upper_half.append((odds << 16) // (odds + (1 << 32)))
        odds += odds >> 8
    return np.array([65536 - probability for probability in upper_half[:0:-1]] + upper_half, np.uint16)


LOGISTIC_TABLE = _build_logistic_table()


class ArithmeticCoder:
    """One arithmetic-coded stream: a decoder of `data` if it is given, otherwise an encoder.

    Once `cancel_event` is set, `run_kernel` raises `CancelledError`.
    """

    def __init__(self, data: bytes | np.ndarray | None = None, cancel_event: Event | None = None) -> None:
        self.is_decoding = data is not None
        self._input = np.frombuffer(b"" if data is None else data, np.uint8).copy()
        self._output: list[bytes] = []
        self._cancel_event = cancel_event
        window = int.from_bytes(self._input[:_WINDOW_BYTES].tobytes(), "big")
        self._state = np.array([0, (1 << 8 * _WINDOW_BYTES) - 1, window, _WINDOW_BYTES, self.is_decoding], np.int64)

    def run_kernel(self, function: Callable[..., None], item_count: int, max_bits_per_item: int, *args: object) -> None:
        """Call `function(state, data, start, stop, *args)` on short consecutive ranges of the items."""
        for items in split_range(item_count, max(1, _BITS_PER_CALL // max_bits_per_item)):
            if self._cancel_event and self._cancel_event.is_set():
                raise CancelledError
            if self.is_decoding:
                function(self._state, self._input, items.start, items.stop, *args)
                is_in_bounds = self._state[_POSITION] <= len(self._input)
                check_integrity(is_in_bounds, f"a coded stream is truncated at {len(self._input)} bytes")
            else:
                capacity = (items.stop - items.start) * max_bits_per_item * _MAX_BYTES_PER_BIT + _WINDOW_BYTES
                buffer = np.empty(capacity, np.uint8)
                self._state[_POSITION] = 0
                function(self._state, buffer, items.start, items.stop, *args)
                self._output.append(buffer[: self._state[_POSITION]].tobytes())

    def finish(self, min_bytes: int = 0) -> bytes:
        """Return the encoded stream, zero-padded to `min_bytes`. When decoding, check that it was fully consumed."""
        low, end = int(self._state[_LOW]), int(self._state[_POSITION])
        if self.is_decoding:
            is_consumed = len(self._input) == max(end, min_bytes) and not self._input[end:].any()
            check_integrity(is_consumed and self._state[_VALUE] == low, "a coded stream has invalid final bytes")
        # One byte of `low` would suffice, but a desynchronized decoder is very unlikely to match all six.
        return b"".join([*self._output, low.to_bytes(_WINDOW_BYTES, "big")]).ljust(min_bytes, b"\0")


def create_tables(index_bits: int, learning_rate: int) -> np.ndarray:
    """Create a table per context. An entry has a weight in its top 20 bits and a learning rate in the other 12."""
    return np.full((8, 1 << index_bits), learning_rate, np.int32)


def choose_index_bits(item_count: int) -> int:
    return min(max(item_count.bit_length() + 2, 10), 18)


@inline
def multiply_add(value: int, factor: int, addend: int) -> int:
    """Return `value * factor + addend`, wrapped to int64. It uses uint64, because signed overflow is undefined."""
    return np.int64(np.uint64(value) * np.uint64(factor) + np.uint64(addend))  # type: ignore[return-value]


@inline
def hash_key(key: int) -> int:
    """Return a key's base table index. Contexts add small offsets to it, so related entries share a cache line."""
    return multiply_add(key, 0x2545F4914F6CDD1D, 0) >> 40


@inline
def combine_keys(first: int, second: int) -> int:
    return multiply_add(multiply_add(first, 1, 1), 0x1E3779B97F4A7C15, second)


@inline
def code_bit(
    state: np.ndarray, data: np.ndarray, tables: np.ndarray, contexts: Contexts, bias: int, bit: int
) -> tuple[int, int]:
    """Code a bit whose logit is `bias` plus one weight per context, and update those weights.

    Return the bit and its prediction error, `65536 * bit - probability`.
    """
    entries = gather_lanes(tables, contexts)
    weights, rates = entries >> 12, entries & 4095
    logit = min(max((sum_lanes(weights) + bias) >> 8, -MAX_LOGIT), MAX_LOGIT)
    probability = np.int64(LOGISTIC_TABLE[np.uint64(logit + MAX_LOGIT)])
    bit = narrow_interval(state, data, probability, bit)
    error, variance = (bit << 16) - probability, (probability * (65536 - probability)) >> 16
    weights = clip_lanes(weights + ((rates * error + (1 << 13)) >> 14), (1 << 19) - 1)
    rates = rates - ((((rates * rates) >> 8) * variance + (1 << 22)) >> 23)
    scatter_lanes(tables, contexts, (weights << 12) + rates)
    return bit, error  # type: ignore[return-value]


@inline
def narrow_interval(state: np.ndarray, data: np.ndarray, probability: int, bit: int) -> int:
    """Narrow the coder's interval by one bit, and shift out the leading bytes that its two ends share."""
    low, high, value, is_decoding = state[_LOW], state[_HIGH], state[_VALUE], state[_IS_DECODING]
    middle = low + ((high - low) >> 16) * probability
    bit = int(value <= middle) if is_decoding else bit
    low, high = (low if bit else middle + 1), (middle if bit else high)
    while (low ^ high) >> _TOP_BYTE_SHIFT == 0:
        position, byte = state[_POSITION], 0
        if position < len(data):
            if not is_decoding:
                data[position] = low >> _TOP_BYTE_SHIFT
            byte = data[position]
        state[_POSITION] = position + 1
        low, high = (low & _LOW_BYTES_MASK) << 8, (high & _LOW_BYTES_MASK) << 8 | 255
        value = (value & _LOW_BYTES_MASK) << 8 | byte
    state[_LOW], state[_HIGH], state[_VALUE] = low, high, value
    return bit


@inline
def code_in_range(
    state: np.ndarray,
    data: np.ndarray,
    tables: np.ndarray,
    contexts: Contexts,
    salt: int,
    full_range: tuple[int, int],
    feasible_range: tuple[int, int],
    value: int,
) -> int:
    """Code an integer by bisecting the inclusive `full_range`. A step that `feasible_range` decides costs no bit.

    `salt` separates the table entries of different quantities that have the same `contexts`.
    """
    low, high = full_range
    a, b, c, d, e, f, g, h = contexts
    while low < high:
        middle = low + ((high - low) >> 1)
        is_above = np.int64(middle < feasible_range[0])
        if feasible_range[0] <= middle < feasible_range[1]:
            offset = hash_key(combine_keys(salt, middle))
            shifted = (a + offset, b + offset, c + offset, d + offset, e + offset, f + offset, g + offset, h + offset)
            is_above = code_bit(state, data, tables, shifted, 0, np.int64(value > middle))[0]
        low, high = (middle + 1 if is_above else low), (high if is_above else middle)
    return low


@inline
def code_up_to(
    state: np.ndarray, data: np.ndarray, tables: np.ndarray, contexts: Contexts, salt: int, maximum: int, value: int
) -> int:
    """Code an integer from 0 to `maximum`."""
    full_range = (np.int64(0), np.int64(maximum))
    return code_in_range(state, data, tables, contexts, np.int64(salt), full_range, full_range, np.int64(value))


@inline
def code_word(state: np.ndarray, data: np.ndarray, tables: np.ndarray, contexts: Contexts, value: int) -> int:
    """Code any 64-bit word as its bit length and then its lower bits, so that small values cost least."""
    bit_length = code_up_to(state, data, tables, contexts, -1, 64, get_bit_length(value))
    if bit_length == 0:
        return 0
    top_bit = 1 << (bit_length - 1)
    lower_mask = ~(-1 << (bit_length - 1))
    return top_bit | code_up_to(state, data, tables, contexts, -1 - bit_length, lower_mask, value ^ top_bit)
