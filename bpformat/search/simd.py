"""SIMD distances from a few queries to the 64 codes of a block, with one code in each byte lane.

A step reads one byte of every code. For `hamming`, it counts the bits that differ from the query's. For the other
metrics, it looks up each nibble in a table of 16 costs built for the query (see `metrics.py`), which is one instruction
on x86 and Arm. Costs accumulate in bytes and are widened before they can overflow.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from bpformat._utils.intrinsics import CodeGenerator, IntrinsicDefinition, Values, call_llvm_intrinsic
from bpformat._utils.reference import Reference
from bpformat.search.emitter import CPU_FEATURES, HAS_AVX512, HAS_VECTOR_POPCOUNT, I8, I32, I64, Emitter
from bpformat.search.index import LANES

type _BinaryOperation = Callable[[ir.Value, ir.Value], ir.Value]

_BYTE_VECTOR = ir.VectorType(I8, LANES)
# The byte shuffle and its lane count for each CPU feature, widest first.
_SHUFFLES = {
    "+avx512bw": ("llvm.x86.avx512.pshuf.b.512", 64),
    "+avx2": ("llvm.x86.avx2.pshuf.b", 32),
    "+ssse3": ("llvm.x86.ssse3.pshuf.b.128", 16),
    "+neon": ("llvm.aarch64.neon.tbl1.v16i8", 16),
}
TILE_SIZE = 8 if HAS_AVX512 else 4
"""The number of queries that share one pass over a block's nibbles: as many as fit in the registers."""
NO_MINIMUM = 1 << 32
_ADDER_LEVELS = 3


@intrinsic
def get_tile_size(_: Context, batch: Reference) -> IntrinsicDefinition:
    """Return the number of queries of `measure_tile`, as a constant. With `hamming`, queries share no work."""
    return types.int64(batch), lambda *_: I64(TILE_SIZE if _has_tree_terms(batch) else 1)


@intrinsic
def measure_codes(
    _: Context, block: types.Tuple, bias: types.Tuple, batch: Reference, query: types.Integer, sums: types.Tuple
) -> IntrinsicDefinition:
    """Set a row of sums to the bias plus the query's cost to each code of the block.

    `block`, `bias` and `sums` are each a pair of an array and an index into it.
    """
    return types.void(block, bias, batch, types.int64, sums), _create_distance_codegen(is_box=False)


@intrinsic
def measure_tile(
    _: Context, block: types.Tuple, bias: types.Tuple, batch: Reference, queries: types.Tuple, sums: types.Tuple
) -> IntrinsicDefinition:
    """Apply `measure_codes` to a tile of queries, one row each. `queries` is an int32 array and a start index."""
    return types.void(block, bias, batch, queries, sums), _create_distance_codegen(is_box=False)


@intrinsic
def measure_boxes(
    _: Context, block: types.Tuple, bias: types.Tuple, batch: Reference, query: types.Integer, sums: types.Tuple
) -> IntrinsicDefinition:
    """Apply `measure_codes` to the nearest code in each box. `block` has the AND masks, and the next the OR masks."""
    return types.void(block, bias, batch, types.int64, sums), _create_distance_codegen(is_box=True)


@intrinsic
def compare_less_equal(_: Context, sums: types.Array, row: types.Integer, limit: types.Integer) -> IntrinsicDefinition:
    """Return a bit mask of `sums[row] <= limit`. `limit` must fit in the dtype of `sums`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        emitter = Emitter(context, builder)
        values = emitter.load_row(emitter.wrap_array(sums, args[0]), args[1])
        bound = emitter.splat(builder.trunc(args[2], values.type.element), LANES)
        return builder.bitcast(builder.icmp_unsigned("<=", values, bound), I64)

    return types.uint64(sums, types.int64, types.int64), codegen


@intrinsic
def keep_lanes(_: Context, sums: types.Array, row: types.Integer, lane_mask: types.Integer) -> IntrinsicDefinition:
    """Set the lanes of `sums[row]` outside a bit mask to the maximum of the dtype.

    Return the row's minimum, or `NO_MINIMUM` if no lane is below that maximum.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        emitter = Emitter(context, builder)
        array = emitter.wrap_array(sums, args[0])
        values = emitter.load_row(array, args[1])
        is_kept, element = builder.bitcast(args[2], ir.VectorType(ir.IntType(1), LANES)), values.type.element
        values = builder.select(is_kept, values, values.type([-1] * LANES))
        builder.store(
            values, builder.bitcast(emitter.get_row_pointer(array, args[1]), values.type.as_pointer()), align=1
        )
        minimum = call_llvm_intrinsic(builder, f"llvm.vector.reduce.umin.v{LANES}i{element.width}", element, values)
        return builder.select(
            builder.icmp_unsigned("==", minimum, element(-1)), I64(NO_MINIMUM), builder.zext(minimum, I64)
        )

    return types.int64(sums, types.int64, types.uint64), codegen


def _has_tree_terms(batch_type: Reference) -> bool:
    return bool(batch_type.get_field_type("steps_per_tree") != types.none)


def _create_distance_codegen(is_box: bool) -> CodeGenerator:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        _DistanceEmitter(context, builder, signature.args, args, is_box).emit()

    return codegen


class _DistanceEmitter(Emitter):
    """The IR of the `measure_*` intrinsics. Each list of values has one entry per query."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, arg_types: Sequence[types.Type], args: Values, is_box: bool
    ) -> None:
        super().__init__(context, builder)
        block_type, bias_type, batch_type, query_type, sums_type = arg_types
        block, bias, batch, query, sums = args
        batch_fields = zip(
            batch_type.tuple_type.fields,
            batch_type.tuple_type,
            cgutils.unpack_tuple(builder, builder.load(batch)),
            strict=True,
        )
        self.batch = {
            name: self.wrap_array(field_type, value) if isinstance(field_type, types.Array) else value
            for name, field_type, value in batch_fields
        }
        self.has_tree_terms = _has_tree_terms(batch_type)
        self.queries = [query]
        if query_type != types.int64:
            tile_size = TILE_SIZE if self.has_tree_terms else 1
            queue = self.get_row_pointer(*self.unpack_indexed_array(query_type, query))
            self.queries = [builder.zext(self.load(I32, queue, I64(index)), I64) for index in range(tile_size)]
        blocks, block_index = self.unpack_indexed_array(block_type, block)
        self.block = self.get_row_pointer(blocks, block_index)
        self.or_masks = self.get_row_pointer(blocks, builder.add(block_index, I64(1))) if is_box else None
        initial_sums = self.load_row(*self.unpack_indexed_array(bias_type, bias))
        sums_array, first_row = self.unpack_indexed_array(sums_type, sums)
        self.sum_pointers = []
        for index in range(len(self.queries)):
            row_pointer = self.get_row_pointer(sums_array, builder.add(first_row, I64(index)))
            self.sum_pointers.append(builder.bitcast(row_pointer, initial_sums.type.as_pointer()))
        for pointer in self.sum_pointers:
            builder.store(initial_sums, pointer, align=1)

    def emit(self) -> None:
        term_count, terms_per_chunk = self.batch["term_count"], self.batch["terms_per_chunk"]
        has_adders = not self.has_tree_terms and not HAS_VECTOR_POPCOUNT
        if has_adders:
            terms_per_chunk = self.builder.shl(terms_per_chunk, I64(_ADDER_LEVELS))
        with self.emit_loop(I64(0), term_count, terms_per_chunk) as start:
            stop = self.builder.add(start, terms_per_chunk)
            stop = call_llvm_intrinsic(self.builder, "llvm.smin.i64", I64, stop, term_count)
            accumulators = self.create_variables([_BYTE_VECTOR(None)] * len(self.queries))
            if has_adders:
                start = self._emit_adders(start, stop, *accumulators)
            with self.emit_loop(start, stop) as term:
                costs = self._emit_tree_costs(term) if self.has_tree_terms else [self._count_ones(self._compare(term))]
                self._accumulate(accumulators, costs, self.builder.add)
            self._add_to_sums(self.load_variables(accumulators))

    def _emit_adders(self, start: ir.Value, stop: ir.Value, accumulator: ir.Value) -> ir.Value:
        """Count the differing bits of 8 bytes at a time, and return the index of the first byte that remains."""
        builder, step = self.builder, 1 << _ADDER_LEVELS
        stop = builder.and_(stop, I64(-step))
        carry_counts, *counters = self.create_variables([_BYTE_VECTOR(None)] * (1 + _ADDER_LEVELS))
        with self.emit_loop(start, stop, I64(step)) as byte:
            differences = (self._compare(builder.add(byte, I64(offset))) for offset in itertools.count())
            self._accumulate([carry_counts], [self._count_ones(self.count_bits(counters, differences))], builder.add)
        self._add_to_sums([builder.load(carry_counts)], weight=step)
        counts = map(self._count_ones, reversed(self.load_variables(counters)))
        builder.store(
            functools.reduce(lambda high, low: builder.add(builder.add(high, high), low), counts), accumulator
        )
        return stop

    def _add_to_sums(self, costs: Values, weight: int = 1) -> None:
        builder = self.builder
        for pointer, cost in zip(self.sum_pointers, costs, strict=True):
            sums = builder.load(pointer, align=1)
            wide_costs = builder.mul(builder.zext(cost, sums.type), sums.type([weight] * LANES))
            builder.store(builder.add(sums, wide_costs), pointer, align=1)

    def _compare(self, byte: ir.Value) -> ir.Value:
        """Return the bits of a byte in which each lane differs from the only query."""
        [query] = self.queries
        return self.builder.xor(self._load_stored_bytes(query, byte), self._load_query_byte(query, byte))

    def _count_ones(self, bits: ir.Value) -> ir.Value:
        return call_llvm_intrinsic(self.builder, f"llvm.ctpop.v{LANES}i8", _BYTE_VECTOR, bits)

    def _emit_tree_costs(self, tree: ir.Value) -> Values:
        builder, step_count = self.builder, self.batch["steps_per_tree"]
        maximum = functools.partial(call_llvm_intrinsic, builder, f"llvm.umax.v{LANES}i8", _BYTE_VECTOR)

        def emit_costs(step: ir.Value) -> Values:
            return self._emit_step_costs(step, self.load(I64, self.batch["step_bytes"].data, step), maximum)

        first_step = builder.mul(tree, step_count)
        max_costs = [cgutils.alloca_once_value(builder, cost) for cost in emit_costs(first_step)]
        with (
            builder.if_then(builder.icmp_signed(">", step_count, I64(1))),
            self.emit_loop(builder.add(first_step, I64(1)), builder.add(first_step, step_count)) as step,
        ):
            self._accumulate(max_costs, emit_costs(step), maximum)
        return [builder.load(cost) for cost in max_costs]

    def _emit_step_costs(self, step: ir.Value, byte: ir.Value, combine: _BinaryOperation) -> Values:
        builder, table_type, costs = self.builder, ir.VectorType(I8, 16), []
        for query in self.queries:  # LLVM deduplicates the loads and the nibble extraction across queries.
            values, tables = self._load_stored_bytes(query, byte), self.get_row_pointer(self.batch["tables"], query)
            nibbles = builder.lshr(values, _BYTE_VECTOR([4] * LANES)), builder.and_(values, _BYTE_VECTOR([15] * LANES))
            table_indices = [builder.add(builder.shl(step, I64(1)), I64(nibble)) for nibble in range(2)]
            nibble_costs = [
                self._look_up_nibbles(self.load(table_type, tables, table_index), nibble)
                for table_index, nibble in zip(table_indices, nibbles, strict=True)
            ]
            costs.append(combine(*nibble_costs))
        return costs

    def _load_stored_bytes(self, query: ir.Value, byte: ir.Value) -> ir.Value:
        """Load a byte of each lane's code. For a box, use the query's bits wherever the box allows them."""
        values = self.load(_BYTE_VECTOR, self.block, byte)
        if self.or_masks is None:
            return values
        values = self.builder.or_(values, self._load_query_byte(query, byte))
        return self.builder.and_(values, self.load(_BYTE_VECTOR, self.or_masks, byte))

    def _load_query_byte(self, query: ir.Value, byte: ir.Value) -> ir.Value:
        """Load a byte of the query's code into every lane."""
        eight_copies = self.load(I64, self.get_row_pointer(self.batch["repeated_bytes"], query), byte)
        return self.builder.bitcast(self.splat(eight_copies, LANES // 8), _BYTE_VECTOR)

    def _accumulate(self, accumulators: Values, values: Values, combine: _BinaryOperation) -> None:
        for accumulator, value in zip(accumulators, values, strict=True):
            self.builder.store(combine(self.builder.load(accumulator), value), accumulator)

    def _look_up_nibbles(self, table: ir.Value, nibbles: ir.Value) -> ir.Value:
        """Return `table[nibble]` in each lane."""
        builder = self.builder
        name, width = next((shuffle for feature, shuffle in _SHUFFLES.items() if feature in CPU_FEATURES), ("", 0))
        if not name:
            return self._look_up_by_comparison(table, nibbles)
        tiled_table = self.shuffle([lane % 16 for lane in range(width)], table)
        vectors = []
        for start in range(0, LANES, width):
            indices = self.shuffle(range(start, start + width), nibbles)
            vectors.append(call_llvm_intrinsic(builder, name, tiled_table.type, tiled_table, indices))
        while len(vectors) > 1:  # Concatenate pairwise.
            lanes = range(2 * vectors[0].type.count)
            vectors = [self.shuffle(lanes, *pair) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
        return builder.bitcast(vectors[0], _BYTE_VECTOR)

    def _look_up_by_comparison(self, table: ir.Value, nibbles: ir.Value) -> ir.Value:
        builder = self.builder
        result = cgutils.alloca_once_value(builder, _BYTE_VECTOR(None))
        with self.emit_loop(I8(0), I8(16)) as nibble:
            matches = builder.icmp_unsigned("==", nibbles, self.splat(nibble, LANES))
            entry = self.splat(builder.extract_element(table, nibble), LANES)
            builder.store(builder.select(matches, entry, builder.load(result)), result)
        return builder.load(result)
