"""Coding of integer arrays (`spec/archive.md`, section 3). When decoding, the input arrays are filled in place."""

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.intrinsics import get_bit_length
from bpformat._utils.jit import bare_kernel, inline
from bpformat.layouts.archive.coder import (
    ArithmeticCoder,
    Contexts,
    choose_index_bits,
    code_up_to,
    code_word,
    combine_keys,
    create_tables,
    hash_key,
    multiply_add,
)

_MAX_BITS_PER_VALUE = 80
_LEARNING_RATE = 2048
_UNBOUNDED = -1


def code_symbols(
    coder: ArithmeticCoder, values: np.ndarray, maximum: int, hints: np.ndarray | None = None
) -> np.ndarray:
    """Code int64 values from 0 to `maximum`, predicting each from the previous values and from its hint."""
    hints = np.zeros(len(values), np.int64) if hints is None else hints
    if maximum:
        max_bits = _MAX_BITS_PER_VALUE if maximum == _UNBOUNDED else maximum.bit_length()
        tables = create_tables(choose_index_bits(len(values)), _LEARNING_RATE)
        coder.run_kernel(_code_sequence, len(values), max_bits, values, hints, maximum, np.zeros(4, np.int64), tables)
    return values


def code_words(coder: ArithmeticCoder, values: np.ndarray) -> np.ndarray:
    """Code arbitrary int64 values. Repeated values and small non-negative values cost least."""
    return code_symbols(coder, values, _UNBOUNDED)


def code_counts(coder: ArithmeticCoder, *counts: int) -> list[int]:
    """Code a few scalars, and return them as unsigned integers."""
    return code_words(coder, np.array(counts, np.int64)).view(np.uint64).tolist()


def code_deltas(coder: ArithmeticCoder, values: np.ndarray) -> np.ndarray:
    """Code arbitrary int64 values as zigzag-encoded differences from the previous value."""
    deltas = np.diff(values, prepend=0)
    zigzag = code_words(coder, deltas << 1 ^ deltas >> 63)
    return np.cumsum((zigzag.view(np.uint64) >> 1).view(np.int64) ^ -(zigzag & 1))


def code_runs(coder: ArithmeticCoder, values: np.ndarray, lengths: np.ndarray, radixes: np.ndarray) -> np.ndarray:
    """Code runs of arbitrary int64 values, each with a radix: 2, 10, or 1 for none.

    A run costs least if it increases and its values have many trailing zeros in its radix.
    """
    is_first = np.zeros(len(values), bool)
    is_first[lengths_to_offsets(lengths)[:-1][lengths > 0]] = True
    args = (values, is_first, np.repeat(radixes.astype(np.uint8), lengths), np.zeros(4, np.int64))
    tables = create_tables(choose_index_bits(len(values)), _LEARNING_RATE)
    coder.run_kernel(_code_run_values, len(values), _MAX_BITS_PER_VALUE, *args, tables)
    return values


@bare_kernel
def _code_sequence(
    state: np.ndarray,
    data: np.ndarray,
    start: int,
    stop: int,
    values: np.ndarray,
    hints: np.ndarray,
    maximum: int,
    loop_state: np.ndarray,
    tables: np.ndarray,
) -> None:
    """Code `values[start:stop]`. `loop_state` carries local variables from one call to the next."""
    previous, second_previous = loop_state[0], loop_state[1]
    repeat_history, repeat_count = loop_state[2], loop_state[3]
    for index in range(start, stop):
        hint, value = hints[index], values[index]
        contexts = (
            0,
            hash_key(hint),
            hash_key(previous),
            hash_key(combine_keys(previous, hint)),
            hash_key(combine_keys(previous, second_previous)),
            hash_key(combine_keys(previous, repeat_history)),
            hash_key(combine_keys(previous, get_bit_length(repeat_count))),
            hash_key(combine_keys(get_bit_length(previous), get_bit_length(second_previous))),
        )
        if maximum != _UNBOUNDED:
            value = code_up_to(state, data, tables, contexts, 0, maximum, value)
        elif code_up_to(state, data, tables, contexts, 0, 1, np.int64(value != previous)):
            value = code_word(state, data, tables, contexts, value)
        else:
            value = previous
        values[index] = value
        repeat_history = (repeat_history * 2 + (value == previous)) & 0xFF
        repeat_count = repeat_count + 1 if value == previous else 0
        previous, second_previous = value, previous
    loop_state[0], loop_state[1] = previous, second_previous
    loop_state[2], loop_state[3] = repeat_history, repeat_count


@bare_kernel
def _code_run_values(
    state: np.ndarray,
    data: np.ndarray,
    start: int,
    stop: int,
    values: np.ndarray,
    is_first: np.ndarray,
    radixes: np.ndarray,
    loop_state: np.ndarray,
    tables: np.ndarray,
) -> None:
    """Code each value as its count of trailing zeros, then its delta in units of `radix**zeros`.

    `average_bits` is 4 times a moving average of `delta_bits`, the approximate bit length of `delta * unit`.
    """
    previous_zeros, previous_delta = loop_state[0], loop_state[1]
    delta_bits, average_bits = loop_state[2], loop_state[3]
    for index in range(start, stop):
        radix, value = radixes[index], values[index]
        run_key = radix * 2 + is_first[index]
        previous = 0 if is_first[index] else values[index - 1]
        max_zeros = 62 if radix == 2 else 18 if radix == 10 else 0
        zeros, unit = 0, 1
        while zeros < max_zeros and value and value % (unit * radix) == 0:
            zeros, unit = zeros + 1, unit * radix
        contexts = _compute_run_contexts(run_key, previous_zeros, previous_delta, delta_bits, average_bits >> 2, 0)
        zeros = code_up_to(state, data, tables, contexts, 0, max_zeros, zeros)
        unit = 1
        for _ in range(zeros):  # numba's ** overflows in an intermediate product.
            unit *= radix
        unit_bits = get_bit_length(unit)
        contexts = _compute_run_contexts(
            run_key,
            zeros - previous_zeros,
            previous_delta,
            delta_bits - unit_bits,
            (average_bits >> 2) - unit_bits,
            previous // unit & 1,
        )
        delta = multiply_add(previous // unit, -1, value // unit)
        sign = 1 - 2 * code_up_to(state, data, tables, contexts, 1, is_first[index], np.int64(delta < 0))
        delta = multiply_add(code_word(state, data, tables, contexts, multiply_add(delta, sign, 0)), sign, 0)
        values[index] = multiply_add(multiply_add(previous // unit, 1, delta), unit, 0)
        previous_zeros, previous_delta, delta_bits = zeros, delta, get_bit_length(delta) + unit_bits
        average_bits = 4 * delta_bits if is_first[index] else (average_bits >> 1) + 2 * delta_bits
    loop_state[0], loop_state[1] = previous_zeros, previous_delta
    loop_state[2], loop_state[3] = delta_bits, average_bits


@inline
def _compute_run_contexts(
    run_key: int, zeros: int, delta: int, delta_bits: int, average_bits: int, parity: int
) -> Contexts:
    return (
        hash_key(run_key),
        hash_key(combine_keys(run_key, zeros)),
        hash_key(combine_keys(run_key, delta)),
        hash_key(combine_keys(run_key, delta_bits)),
        hash_key(combine_keys(run_key, average_bits)),
        hash_key(combine_keys(run_key, parity)),
        hash_key(combine_keys(combine_keys(run_key, zeros), average_bits)),
        hash_key(combine_keys(combine_keys(run_key, zeros), delta)),
    )
