"""archive.md, section 6: the codes of the rows."""

import copy
import itertools
import math
import zlib
from dataclasses import dataclass

from ..forest import Forest
from ..values import Value
from .floats import encode_binary_float
from .streams import HASH_MULTIPLIER, Model, Stream, bit_length, clip, combine_keys, hash_key, wrap

SCALE = 2**30
FACTOR_COUNT = 16


@dataclass
class Interval:
    """What the splits decoded so far imply about one column of one row."""

    low: int
    high: int
    may_be_missing: bool
    allowed: set[int]


class CodeModel(Model):
    """A `Model` with latent factors for each column."""

    def __init__(self, table_bits: int, column_count: int) -> None:
        super().__init__(table_bits, 4095)
        self.factors = [
            [compute_initial_factor(FACTOR_COUNT * column + index) for index in range(FACTOR_COUNT)]
            for column in range(column_count)
        ]


def compute_initial_factor(index: int) -> int:
    seed = wrap((index + 1) * HASH_MULTIPLIER)
    return wrap((seed ^ seed >> 32) * HASH_MULTIPLIER) >> 54


def compute_hints(labels: list[Value], first_chunk_labels: list[Value], task: str, type_name: str) -> list[int]:
    """Compute each row's hint from its label."""

    def to_integer(label: Value) -> int:
        if type_name.startswith("float"):
            return encode_binary_float(label, int(type_name.removeprefix("float")))
        return wrap(label)

    if task == "regression":
        sorted_labels = sorted(map(to_integer, first_chunk_labels))
        octiles = [sorted_labels[index * len(sorted_labels) // 8] for index in range(1, 8)]
        return [sum(octile < to_integer(label) for octile in octiles) for label in labels]
    if type_name == "text":
        return [zlib.crc32(label.encode()) for label in labels]
    return [integer ^ integer >> 32 for integer in map(to_integer, labels)]


class CodeReader:
    """Decode the chunks of one archive. The first chunk must be read first."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.first_chunk_model: CodeModel | None = None
        splits = {index: node for index, node in enumerate(forest.nodes) if node.column >= 0}
        self.used_columns = sorted({node.column for node in splits.values()})

        column_set_pairs = sorted({(node.column, -1 - node.test) for node in splits.values() if node.test < 0})
        self.categories: dict[int, list[int]] = {}
        for column, set_index in column_set_pairs:
            self.categories[column] = sorted({*self.categories.get(column, []), *forest.sets[set_index]})
        word_counts = [(len(self.categories[column]) + 64) // 64 for column, _ in column_set_pairs]
        word_offsets = dict(zip(column_set_pairs, itertools.accumulate(word_counts, initial=0), strict=False))

        # Both are keyed by node index.
        self.positions: dict[int, int] = {}
        self.members: dict[int, set[int]] = {}
        for index, node in splits.items():
            if node.test < 0:
                self.positions[index] = -1 - word_offsets[node.column, -1 - node.test]
                self.members[index] = set(map(self.categories[node.column].index, forest.sets[-1 - node.test]))
            else:
                thresholds = forest.thresholds[node.column]
                is_infinite = thresholds[node.test] == math.inf
                self.positions[index] = SCALE if is_infinite else (node.test + 1) * SCALE // (len(thresholds) + 1)

    def read_chunk(self, data: bytes, hints: list[int]) -> list[str]:
        """Return each row's code as a string of bits."""
        stream, forest, column_count = Stream(data), self.forest, len(self.used_columns)
        hint_changes = [previous != hint for previous, hint in itertools.pairwise(hints)]
        code_changes = [1, *stream.read_symbols(len(hints) - 1, 1, hint_changes)]
        if self.first_chunk_model is None:
            self.references = stream.read_symbols(column_count, 2 * column_count)
            max_table_bits = min(max(bit_length(len(forest.nodes)) + 1, 19), 21)
            table_bits = min(max(bit_length(len(hints) * len(forest.roots) * forest.depth) - 4, 12), max_table_bits)
            model = self.first_chunk_model = CodeModel(table_bits, column_count)
        else:
            model = copy.deepcopy(self.first_chunk_model)
        recent_rows = [
            self.create_intervals(),
            self.create_intervals(),
        ]  # The current row first, then the two before it.
        codes: list[str] = []
        for hint, is_new_code in zip(hints, code_changes, strict=True):
            if is_new_code:
                recent_rows = [self.create_intervals(), *recent_rows[:2]]
                codes.append(self.read_code(stream, model, recent_rows, hash_key(hint)))
            else:
                codes.append(codes[-1])
        stream.check_end()
        return codes

    def create_intervals(self) -> list[Interval]:
        """Return the intervals of a row before any split is tested."""
        counts = [len(self.categories[column]) + 1 if column in self.categories else 0 for column in self.used_columns]
        return [
            Interval(low=0, high=count or SCALE, may_be_missing=True, allowed=set(range(count))) for count in counts
        ]

    def read_code(self, stream: Stream, model: CodeModel, recent_rows: list[list[Interval]], hint_hash: int) -> str:
        row_factors, first_leaf_hash, last_leaf_hash, paths = [0] * FACTOR_COUNT, 0, 0, []
        for tree, node_index in enumerate(self.forest.roots):
            path, row_hashes = "", (last_leaf_hash, first_leaf_hash, hint_hash)
            while (node := self.forest.nodes[node_index]).column >= 0:
                bit = self.read_branch(stream, model, recent_rows, row_factors, node_index, row_hashes)
                path, node_index = path + str(bit), node.right_child if bit else node_index + 1
            paths.append(path)
            last_leaf_hash = hash_key(node_index + 1)
            if tree == 0:
                first_leaf_hash = last_leaf_hash
        return self.forest.encode_paths(paths)

    def read_branch(
        self,
        stream: Stream,
        model: CodeModel,
        recent_rows: list[list[Interval]],
        row_factors: list[int],
        node_index: int,
        row_hashes: tuple[int, int, int],
    ) -> int:
        """Return 1 if the current row goes right at a split, and update its interval, `row_factors` and `model`."""
        node, position = self.forest.nodes[node_index], self.positions[node_index]
        column, members = self.used_columns.index(node.column), self.members.get(node_index, set())
        interval, previous, reference = (
            recent_rows[0][column],
            recent_rows[1][column],
            self.get_reference(recent_rows, column),
        )
        low, high = interval.low, interval.high
        if position >= 0:
            left, right = max(min(high, position) - low, 0), max(high - max(low, position), 0)
            split_key, octile, damping = column, position >> 27, (31 - bit_length(max(high - low, 0))) >> 1
            side = bit_length(max(previous.low - position + 1, 0)) - bit_length(max(position - previous.high + 1, 0))
        else:
            left, right = len(interval.allowed - members), len(interval.allowed & members)
            split_key, octile, damping = -1 - node_index, 0, 0
            side = min(previous.high - previous.low, 2) * (1 if previous.low in members else -1)
        can_go_left = left > 0 or (interval.may_be_missing and not node.missing_right)
        can_go_right = right > 0 or (interval.may_be_missing and node.missing_right)
        if not (can_go_left and can_go_right):
            return int(can_go_right)

        previous_context = 4 * side + 2 * (previous.low >= high) + (previous.high <= low)
        distance = (reference.low + reference.high - 2 * position) >> 25
        reference_context = bit_length(distance) if distance >= 0 else -1 - bit_length(-1 - distance)
        contexts = [
            *(row_hash + node_index for row_hash in row_hashes),
            row_hashes[2] + 8 * split_key + octile,
            hash_key(combine_keys(position, low * 2**32 + high)) + column,
            257 * split_key + previous_context,
            257 * (128 * bit_length(left) + 4 * bit_length(right) + 2 * (low == 0) + (high == SCALE))
            + previous_context,
            65 * split_key + 16 * ((reference.high - reference.low) >> 29) + reference_context,
        ]
        pairs = list(zip(model.factors[column], row_factors, strict=True))
        bit = stream.read_bit(model, contexts, sum(factor * value for factor, value in pairs) >> (8 + damping))

        error = stream.error >> damping
        model.factors[column] = [clip(factor + ((value * error + 2**21) >> 22), 11000) for factor, value in pairs]
        row_factors[:] = [clip(value + ((factor * error + 2**15) >> 16), 11000) for factor, value in pairs]
        interval.may_be_missing = interval.may_be_missing and bit == node.missing_right
        if position >= 0:
            interval.low, interval.high = (max(low, position), high) if bit else (low, min(high, position))
        else:
            interval.allowed = interval.allowed & members if bit else interval.allowed - members
            interval.low, interval.high = min(interval.allowed, default=0), max(interval.allowed, default=-1) + 1
        return bit

    def get_reference(self, recent_rows: list[list[Interval]], column: int) -> Interval:
        """Return the interval that predicts `column`."""
        if self.references[column] == 0:
            return recent_rows[2][column]
        row_lag, column_offset = divmod(self.references[column] - 1, len(self.used_columns))
        return recent_rows[row_lag][(column + column_offset) % len(self.used_columns)]
