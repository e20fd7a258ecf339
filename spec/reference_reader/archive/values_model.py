"""values.md, sections 3 and 4: the indices of a modeled column."""

import bisect
from collections.abc import Sequence

from .streams import Model, Stream, bit_length, clip, combine_keys, hash_key, wrap
from .values_header import GRID, Column


def update_summaries(summaries: list[list[int]], indices: list[int]) -> None:
    """Add a modeled column to the sources -1, -2 and -3."""
    for row, index in enumerate(indices):
        summaries[0][row] = wrap((summaries[0][row] + index) * 0x1E3779B97F4A7C15)
        summaries[1][row] += row > 0 and index != indices[row - 1]
        summaries[2][row] = wrap(summaries[2][row] + index**3)


def compute_log(x: int) -> int:
    if x <= 0:
        return 0
    e = bit_length(x) - 1
    f = (x * 65536 >> e) - 65536
    return ((e + 3) << 16) + f + (f * (65536 - f) * (28709 - (f * (15512 - (f * 5263 >> 16)) >> 16)) >> 32)


def compute_exp(y: int) -> int:
    e, f = divmod(min(max(y, 0), 60 << 16), 65536)
    return (65536 + f - (f * (65536 - f) * (20120 + (f * (4288 + (f * 897 >> 16)) >> 16)) >> 32)) << e >> 16


def quantize_magnitude(v: int) -> int:
    return 2 * bit_length(v) + (2 * v >> max(bit_length(v) - 1, 0)) % 2


def compute_relative_offset(d: int, s: int, level: int) -> int:
    width = min(max(level + 7 - (s >> 1), 0), 7)
    return 64 * width + 2 * min(max(quantize_magnitude(abs(d)) - s + 6, 0), 23) + (d < 0)


def compute_level_offset(d: int, level: int) -> int:
    return 32 * level + 2 * min(max(bit_length(abs(d)) - level + 4, 0), 15) + (d < 0)


class IndexReader:
    """Reads the index of the row after those in `column.indices`."""

    def __init__(self, stream: Stream, column: Column, earlier: list[Column], summaries: list[list[int]]) -> None:
        self.stream, self.column, self.summaries = stream, column, summaries
        self.sources = [column, *reversed(earlier)]
        self.model, self.gains = Model(column.table_bits, 4095), [[49152] * 8 for _ in range(67)]
        self.scales, self.history, self.previous = [0, 0], 0, 0
        self.recall: dict[int, tuple[int, int]] = {}
        # The state of the current row.
        self.keys, self.predictions, self.sizes = [0] * 8, [0, 0], [0, 0]
        self.known = self.recalled = self.raw = 0

    def read_index(self) -> int:
        column, mode = self.column, self.column.mode - 1
        terms = [
            (number, self.get_cell(source, lag, 0) >> shift, mask)
            for number, (source, lag, shift, mask) in enumerate(column.context_terms)
            if mask
        ]
        self.keys = [
            sum(x * pow(0x2C9277B5, number + 1, 2**32) for number, x, mask in terms if mask >> k & 1) % 2**32 >> 14
            for k in range(8)
        ]
        recall_key = combine_keys(0, *(x for _, x, mask in terms if mask >> 8))
        slot, candidate = hash_key(recall_key) % 2**column.table_bits, 0
        if column.is_numeric:
            self.predictions = [self.compute_prediction(0), self.compute_prediction(1)]
            self.sizes = [quantize_magnitude(scale + 2) for scale in self.scales]
            stored_key, stored_index = self.recall.get(slot, (0, 0))
            self.known = stored_key == recall_key
            self.recalled = stored_index if self.known else self.previous
            candidate = (self.predictions[column.match - 1] + 4) >> 3 if column.match in (1, 2) else self.recalled
            self.raw = bit_length(min(self.scales) >> 6) if column.storage == GRID else 0

        if column.count == 0 or (column.specials and self.read_flag(66, candidate)):
            return -1 - self.read_magnitude(column.specials - 1, is_special=True)
        if column.mode and self.read_flag(65, mode):
            index = mode
        elif column.match and candidate != mode and self.read_flag(64, candidate):
            index = candidate
        else:
            index = self.read_magnitude(column.count - 1, is_special=False)

        if column.is_numeric:
            if index != mode and (column.match == 0 or index != candidate):
                for j, shift in enumerate((4, 2)):
                    error = min(abs(8 * index - self.predictions[j]), 4 * self.scales[j] + 32)
                    self.scales[j] += (error - self.scales[j] + 2 ** (shift - 1)) >> shift
            self.history = (2 * self.history + (index == candidate)) % 256
            self.recall[slot], self.previous = (recall_key, index), index
        return index

    def get_cell(self, source: int, lag: int, view: int) -> int:
        indices = self.summaries[-1 - source] if source < 0 else self.sources[source].indices
        row = len(self.column.indices) - lag
        if not 0 <= row < len(indices):
            return 0
        if view == 0:
            return indices[row]
        column = self.sources[source]
        index = column.fill if indices[row] < 0 else indices[row]
        return index if view == 1 else column.get_number(index) if view == 2 else compute_log(column.get_number(index))

    def compute_prediction(self, predictor: int) -> int:
        column, entries = self.column, self.column.entries
        view, shift, intercept = column.outputs[predictor]
        terms = column.linear_terms[8 * predictor : 8 * predictor + 8]
        t = wrap(intercept + sum(term[3] * self.get_cell(*term[:3]) for term in terms if term[3])) >> shift
        if view == 3:
            t = compute_exp(t)
        if view >= 2 and not entries:
            t = wrap(t - 8 * column.base)
        elif view >= 2:
            j = bisect.bisect_right(entries, t >> 3) - 1
            is_between = 0 <= j < column.count - 1
            t = 8 * j + ((t - 8 * entries[j]) % 2**64 // (entries[j + 1] - entries[j]) if is_between else 0)
        return min(max(t, 0), 8 * (column.count - 1))

    def read_flag(self, level: int, target: int) -> int:
        node = 63 - level
        states = [64 * s + bit_length(abs(p - 8 * target)) for p, s in zip(self.predictions, self.sizes, strict=True)]
        states += [4 * self.history + 2 * self.known + (self.recalled == target), 0]
        return self.read_bit(level, node, [node - 4 * state for state in states])

    def read_magnitude(self, maximum: int, is_special: bool) -> int:
        m = 0
        for level in reversed(range(bit_length(maximum))):
            middle, node = m + 2**level, (m + 2 ** bit_length(maximum)) >> (level + 1)
            if middle > maximum:
                continue
            if is_special:
                bit = self.read_bit(level, -3 - node)
            elif level < self.raw:
                bit = self.stream.read_bit(self.model, [])  # Without contexts or a bias, p is 32768.
            else:
                d0, d1, d2 = (v - 8 * middle + 4 for v in (*self.predictions, 8 * self.recalled))
                offsets = [
                    compute_relative_offset(d0, self.sizes[0], level),
                    compute_relative_offset(d1, self.sizes[1], level),
                    8 * compute_level_offset(d2, level) + 2 * (self.history % 4) + self.known,
                    compute_level_offset(d0, level),
                ]
                bit = self.read_bit(level, node, offsets)
            m = middle if bit else m
        return m

    def read_bit(self, level: int, node: int, offsets: Sequence[int] = ()) -> int:
        offsets = [*offsets, *[node] * 4] if offsets and self.column.is_numeric else [node] * 8
        entries = self.model.select_entries([key + offset for key, offset in zip(self.keys, offsets, strict=True)])
        inputs, gains = [weight >> 6 for weight, _ in entries], self.gains[level]
        logit = sum(x * (gain >> 8) for x, gain in zip(inputs, gains, strict=True)) >> 10
        bit, error = self.stream.read_bit(self.model, [], logit << 8), self.stream.error
        if abs(error) >= 16:
            variance = abs(error) * (65536 - abs(error)) >> 16
            for entry in entries:
                entry[0] = clip(entry[0] + ((entry[1] * error + 2**13) >> 14), 2**19 - 1)
                entry[1] -= ((entry[1] * entry[1] >> 8) * variance + 2**22) >> 23
            gains[:] = [clip(gain + ((x * error + 2**13) >> 14), 2**20) for x, gain in zip(inputs, gains, strict=True)]
        return bit
