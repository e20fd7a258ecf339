"""SIMD Hamming distances from one query to a block of bit planes (see `planes.py`), with one code in each bit."""

import itertools

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from bpformat._utils.intrinsics import IntrinsicDefinition, Values
from bpformat.search.emitter import HAS_AVX512, I16, I32, I64, Emitter

PLANE_WORDS = 8 if HAS_AVX512 else 4
"""The number of groups in a block of planes, so that a plane fills one register."""
_ADDER_LEVELS = 5
PLANES_PER_STEP = 1 << _ADDER_LEVELS
SUM_PLANES = 10
MAX_SUM = (1 << SUM_PLANES) - 1


@intrinsic
def measure_planes(
    _: Context, block: types.Tuple, offsets: types.Tuple, count: types.Integer, limit: types.Integer, sums: types.Array
) -> IntrinsicDefinition:
    """Return whether any code is within `limit` of a query. If so, `sums` gets `SUM_PLANES` planes, then their mask.

    `block` and `offsets` are each a pair of an array and an index into it. `offsets` has the word offsets of the
    `count` planes where the query differs from the center, padded with that of the zero plane to a multiple of
    `PLANES_PER_STEP`. `limit + count` must not exceed `MAX_SUM`. A code's sum is its distance + `MAX_SUM` - `limit`.
    """

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        emitter = _PlaneEmitter(context, builder)
        blocks, block_index = emitter.unpack_indexed_array(block, args[0])
        block_pointer = emitter.get_row_pointer(blocks, block_index)
        block_end = emitter.get_row_pointer(blocks, builder.add(block_index, I64(1)))
        offsets_pointer = emitter.get_row_pointer(*emitter.unpack_indexed_array(offsets, args[1]))
        sums_pointer = emitter.wrap_array(sums, args[4]).data
        return emitter.emit(block_pointer, block_end, offsets_pointer, args[2], args[3], sums_pointer)

    return types.boolean(block, offsets, types.int64, types.int64, sums), codegen


class _PlaneEmitter(Emitter):
    plane_type = ir.VectorType(I32, 2 * PLANE_WORDS)

    def emit(
        self, block: ir.Value, block_end: ir.Value, offsets: ir.Value, count: ir.Value, limit: ir.Value, sums: ir.Value
    ) -> ir.Value:
        builder = self.builder
        # The sums start so that they overflow as soon as a code is beyond the limit.
        bias_planes = self._to_planes(builder.sub(I64(MAX_SUM), builder.add(limit, count)))
        initial_sums, carry = [], self.plane_type(None)
        for index, bias in enumerate(bias_planes, -SUM_PLANES):
            total, carry = self.add_bits(self.load(self.plane_type, block_end, I64(index)), bias, carry)
            initial_sums.append(total)
        is_beyond, *counters = self.create_variables([carry, *initial_sums[1:]])  # A mismatch adds 2.

        def is_all_beyond() -> ir.Value:
            bits_type = ir.IntType(64 * PLANE_WORDS)
            return builder.icmp_unsigned("==", builder.bitcast(builder.load(is_beyond), bits_type), bits_type(-1))

        words = builder.bitcast(block, I64.as_pointer())
        with self.emit_loop(I64(0), count, I64(PLANES_PER_STEP), is_all_beyond) as start:
            indices = (builder.add(start, I64(index)) for index in itertools.count())
            pointers = (builder.gep(words, [builder.zext(self.load(I16, offsets, index), I64)]) for index in indices)
            carry = self.count_bits(counters[:_ADDER_LEVELS], (self.load(self.plane_type, plane) for plane in pointers))
            for counter in counters[_ADDER_LEVELS:]:
                previous = builder.load(counter)
                builder.store(builder.xor(previous, carry), counter)
                carry = builder.and_(previous, carry)
            builder.store(builder.or_(builder.load(is_beyond), carry), is_beyond)
        has_hit, sums = builder.not_(is_all_beyond()), builder.bitcast(sums, self.plane_type.as_pointer())
        with builder.if_then(has_hit):
            planes = [initial_sums[0], *self.load_variables(counters), builder.not_(builder.load(is_beyond))]
            for index, plane in enumerate(planes):
                builder.store(plane, builder.gep(sums, [I64(index)]), align=1)
        return has_hit

    def _to_planes(self, value: ir.Value) -> list[ir.Value]:
        """Return the low bits of `value` as planes of all zeros or all ones."""
        builder, lane_count = self.builder, self.plane_type.count
        values = self.splat(builder.trunc(value, I32), lane_count)
        shifts = [self.plane_type([31 - bit] * lane_count) for bit in range(SUM_PLANES)]
        return [builder.ashr(builder.shl(values, shift), shifts[0]) for shift in shifts]
