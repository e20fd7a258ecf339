"""archive.md, sections 2 and 3: the arithmetic decoder, and the integer codes built on it."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from ..errors import check_rule

HASH_MULTIPLIER = 0x2545F4914F6CDD1D
ODDS = list(itertools.accumulate(range(2900), lambda odds, _: odds + (odds >> 8), initial=2**32))


def wrap(value: int, bit_width: int = 64) -> int:
    return (value + 2 ** (bit_width - 1)) % 2**bit_width - 2 ** (bit_width - 1)


def bit_length(value: int) -> int:
    return 64 if value < 0 else value.bit_length()


def clip(value: int, limit: int) -> int:
    return max(-limit, min(value, limit))


@functools.lru_cache(2**16)
def hash_key(key: int) -> int:
    return wrap(key * HASH_MULTIPLIER) >> 40


@functools.lru_cache(2**16)
def combine_keys(*keys: int) -> int:
    return functools.reduce(lambda combined, key: wrap((combined + 1) * 0x1E3779B97F4A7C15 + key), keys)


def squash(logit: int) -> int:
    return ODDS[logit] * 65536 // (ODDS[logit] + 2**32) if logit >= 0 else 65536 - squash(-logit)


def compute_table_bits(value_count: int) -> int:
    return min(max(bit_length(value_count) + 2, 10), 18)


class Model:
    """Eight tables of `[weight, rate]` entries, which are created on first use."""

    def __init__(self, table_bits: int, initial_rate: int) -> None:
        self.table_size, self.initial_rate = 2**table_bits, initial_rate
        self.entries: dict[tuple[int, int], list[int]] = {}

    def select_entries(self, contexts: list[int]) -> list[list[int]]:
        return [
            self.entries.setdefault((table, context % self.table_size), [0, self.initial_rate])
            for table, context in enumerate(contexts)
        ]


class Stream:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset = bytes(data), 6
        self.low, self.high, self.value = 0, 2**48 - 1, int.from_bytes(self.data[:6], "big")
        self.error = 0  # The prediction error of the last bit.

    def check_end(self, padded_length: int = 0) -> None:
        check_rule(self.value == self.low, "value must equal low at the end of a stream")
        check_rule(
            self.data[self.offset :] == bytes(max(padded_length - self.offset, 0)), "a stream has trailing bytes"
        )

    def read_bit(self, model: Model, contexts: list[int], bias: int = 0) -> int:
        entries = model.select_entries(contexts)
        probability = squash(clip((bias + sum(weight for weight, _ in entries)) >> 8, 2900))
        middle = self.low + ((self.high - self.low) >> 16) * probability
        bit = int(self.value <= middle)
        self.low, self.high = (self.low, middle) if bit else (middle + 1, self.high)
        while self.low >> 40 == self.high >> 40:
            self.low, self.high = self.low % 2**40 * 256, self.high % 2**40 * 256 + 255
            check_rule(self.offset < len(self.data), "a stream is truncated")
            self.value = self.value % 2**40 * 256 + self.data[self.offset]
            self.offset += 1
        self.error, variance = 65536 * bit - probability, probability * (65536 - probability) >> 16
        for entry in entries:
            weight, rate = entry
            entry[0] = clip(weight + ((rate * self.error + 2**13) >> 14), 2**19 - 1)
            entry[1] = rate - (((rate * rate >> 8) * variance + 2**22) >> 23)
        return bit

    def read_bounded(
        self, model: Model, keys: list[int], salt: int, max_value: int, lower: int = 0, upper: float = math.inf
    ) -> int:
        """Read an integer from 0 to `max_value` by bisection. Steps that `lower` and `upper` decide read no bit."""
        start, end, key_hashes = 0, max_value, list(map(hash_key, keys))
        while start < end:
            middle = (start + end) // 2
            contexts = [key_hash + hash_key(combine_keys(salt, middle)) for key_hash in key_hashes]
            is_above = middle < lower or (middle < upper and self.read_bit(model, contexts))
            start, end = (middle + 1, end) if is_above else (start, middle)
        return start

    def read_word(self, model: Model, keys: list[int]) -> int:
        bit_count = self.read_bounded(model, keys, -1, 64)
        if bit_count == 0:
            return 0
        leading_bit = 2 ** (bit_count - 1)
        return wrap(leading_bit + self.read_bounded(model, keys, -1 - bit_count, leading_bit - 1))

    def read_symbols(self, count: int, max_value: int | None, hints: Sequence[int] | None = None) -> list[int]:
        """Read `count` symbols from 0 to `max_value`, or words if `max_value` is None."""
        model, values = Model(compute_table_bits(count), 2048), []
        last = second_last = history = repeat_count = 0
        for hint in hints or [0] * count:
            keys = [0, hint, last]
            keys += [combine_keys(last, key) for key in (hint, second_last, history, bit_length(repeat_count))]
            keys += [combine_keys(bit_length(last), bit_length(second_last))]
            if max_value is None:
                value = self.read_word(model, keys) if self.read_bounded(model, keys, 0, 1) else last
            else:
                value = self.read_bounded(model, keys, 0, max_value)
            history = (2 * history + (value == last)) % 256
            repeat_count = repeat_count + 1 if value == last else 0
            second_last, last = last, value
            values.append(value)
        return values

    def read_words(self, count: int) -> list[int]:
        return self.read_symbols(count, None)

    def read_counts(self, count: int, total: int) -> list[int]:
        counts = self.read_words(count)
        check_rule(min(counts, default=0) >= 0 and sum(counts) == total, f"counts must be >= 0 and sum to {total}")
        return counts

    def read_deltas(self, count: int) -> list[int]:
        """Read zigzag-coded differences, and return their running sums."""
        unsigned_words = [word % 2**64 for word in self.read_words(count)]
        deltas = [-(word + 1) // 2 if word % 2 else word // 2 for word in unsigned_words]
        return list(map(wrap, itertools.accumulate(deltas)))

    def read_runs(self, lengths: list[int], radixes: Iterable[int]) -> list[list[int]]:
        model = Model(compute_table_bits(sum(lengths)), 2048)
        runs: list[list[int]] = []
        last_zeros = delta = delta_bits = average_bits = 0
        for length, radix in zip(lengths, radixes, strict=True):
            run: list[int] = []
            runs.append(run)
            for _ in range(length):
                is_first, last = not run, run[-1] if run else 0
                run_key = 2 * radix + is_first
                keys = build_run_keys(run_key, delta, last_zeros, delta_bits, average_bits >> 2, 0)
                zeros = self.read_bounded(model, keys, 0, {2: 62, 10: 18, 1: 0}[radix])
                unit = radix**zeros
                scaled_bits = delta_bits - bit_length(unit), (average_bits >> 2) - bit_length(unit)
                keys = build_run_keys(run_key, delta, zeros - last_zeros, *scaled_bits, last // unit % 2)
                sign = -1 if is_first and self.read_bounded(model, keys, 1, 1) else 1
                delta = wrap(sign * self.read_word(model, keys))
                run.append(wrap((last // unit + delta) * unit))
                last_zeros, delta_bits = zeros, bit_length(delta) + bit_length(unit)
                average_bits = 4 * delta_bits if is_first else (average_bits >> 1) + 2 * delta_bits
        return runs


def build_run_keys(
    run_key: int, last_delta: int, zeros: int, delta_bits: int, average_bits: int, parity: int
) -> list[int]:
    keys = [run_key, *(combine_keys(run_key, key) for key in (zeros, last_delta, delta_bits, average_bits, parity))]
    return [*keys, combine_keys(run_key, zeros, average_bits), combine_keys(run_key, zeros, last_delta)]
