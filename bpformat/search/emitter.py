"""Helpers that emit portable LLVM IR for the search intrinsics. LLVM splits each vector to the CPU's width."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.cgutils import _StructProxy as ArrayStruct
from numba.core.registry import cpu_target

from bpformat._utils.intrinsics import Values, broadcast_scalar
from bpformat.search.index import LANES

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


def _get_cpu_features() -> set[str]:
    """Return the CPU features that numba compiles for, which are part of its cache key."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return {*features.split(","), *(["+neon"] if triple.startswith(("aarch64", "arm64")) else [])}


CPU_FEATURES = _get_cpu_features()
HAS_AVX512 = "+avx512bw" in CPU_FEATURES
HAS_VECTOR_POPCOUNT = not CPU_FEATURES.isdisjoint({"+avx512bitalg", "+neon"})
"""Whether one instruction counts the set bits of each byte. If not, carry-save adders first reduce 8 bytes to 1."""


class Emitter:
    """Helpers that emit IR. Arrays must be C-contiguous, and bounds are not checked."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def wrap_array(self, array_type: types.Array, value: ir.Value) -> ArrayStruct:
        return self.context.make_array(array_type)(self.context, self.builder, value)

    def unpack_indexed_array(self, pair_type: types.Tuple, pair: ir.Value) -> tuple[ArrayStruct, ir.Value]:
        array, index = cgutils.unpack_tuple(self.builder, pair)
        return self.wrap_array(pair_type[0], array), index

    def get_row_pointer(self, array: ArrayStruct, index: ir.Value) -> ir.Value:
        """Return a byte pointer to `array[index]`."""
        offset = self.builder.mul(index, self.builder.extract_value(array.strides, 0))
        return self.builder.gep(self.builder.bitcast(array.data, I8.as_pointer()), [offset])

    def load(self, value_type: ir.Type, pointer: ir.Value, index: ir.Value | None = None) -> ir.Value:
        pointer = self.builder.bitcast(pointer, value_type.as_pointer())
        return self.builder.load(self.builder.gep(pointer, [index or I64(0)]), align=1)

    def load_row(self, array: ArrayStruct, index: ir.Value) -> ir.Value:
        return self.load(ir.VectorType(array.data.type.pointee, LANES), self.get_row_pointer(array, index))

    def shuffle(self, lanes: Sequence[int], first: ir.Value, second: ir.Value | None = None) -> ir.Value:
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second or first, mask)

    def splat(self, value: ir.Value, lane_count: int) -> ir.Value:
        return broadcast_scalar(self.builder, value, ir.VectorType(value.type, lane_count))

    @contextlib.contextmanager
    def emit_loop(
        self,
        start: ir.Value,
        stop: ir.Value,
        step: ir.Value | None = None,
        is_done: Callable[[], ir.Value] | None = None,
    ) -> Iterator[ir.Value]:
        """Emit a loop and yield its index. It is not unrolled, which would only spill registers.

        `is_done` emits a condition that ends the loop early, after an iteration.
        """
        builder = self.builder
        entry_block, body_block, exit_block = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", start, stop), body_block, exit_block)
        builder.position_at_end(body_block)
        index = builder.phi(start.type)
        index.add_incoming(start, entry_block)
        yield index
        next_index = builder.add(index, step or start.type(1))
        index.add_incoming(next_index, builder.block)
        stop = builder.select(is_done(), start, stop) if is_done else stop
        back_edge = builder.cbranch(builder.icmp_signed("<", next_index, stop), body_block, exit_block)
        no_unrolling = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
        loop_id = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        loop_id.operands = (loop_id, no_unrolling)  # LLVM identifies a loop by a self-referential metadata node.
        back_edge.set_metadata("llvm.loop", loop_id)
        builder.position_at_end(exit_block)

    def load_variables(self, variables: Values) -> list[ir.Value]:
        return [self.builder.load(variable) for variable in variables]

    def create_variables(self, values: Values) -> list[ir.Value]:
        return [cgutils.alloca_once_value(self.builder, value) for value in values]

    def add_bits(self, left: ir.Value, right: ir.Value, carry: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Emit a full adder for each bit position, and return the sums and the carries."""
        return self._add_pair(left, self.builder.xor(left, right), carry)

    def count_bits(self, counters: Values, inputs: Iterator[ir.Value]) -> ir.Value:
        """Add `2 ** len(counters)` inputs to bit-sliced counters with carry-save adders, and return the carry out.

        `counters` are variables, from the least significant. `inputs` is consumed lazily, to use few registers.
        """
        builder = self.builder
        *lower_counters, counter = counters
        if HAS_AVX512:  # A full adder is two ternary-logic instructions.
            left, right = (self.count_bits(lower_counters, inputs) if lower_counters else next(inputs) for _ in "lr")
            total, carry = self.add_bits(left, right, builder.load(counter))
        else:
            left, parity = self._count_to_pair(lower_counters, inputs)
            total, carry = self._add_pair(left, parity, builder.load(counter))
        builder.store(total, counter)
        return carry

    def _add_pair(self, left: ir.Value, parity: ir.Value, carry: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Like `add_bits`, with `parity` as `left ^ right`."""
        builder = self.builder
        return builder.xor(parity, carry), builder.xor(builder.and_(builder.xor(carry, left), parity), left)

    def _count_to_pair(self, counters: Values, inputs: Iterator[ir.Value]) -> tuple[ir.Value, ir.Value]:
        """Like `count_bits` for twice the inputs, but return the two carries as `(a, a ^ b)`.

        In that form, two full adders take 8 operations instead of 10. It is the MDFA block of "New upper bounds on the
        Boolean circuit complexity of symmetric functions" (Demenkov, Kojevnikov, Kulikov and Yaroslavtsev).
        """
        builder = self.builder
        if not counters:
            first = next(inputs)
            return first, builder.xor(first, next(inputs))
        *lower_counters, counter = counters
        (first, parity), previous = self._count_to_pair(lower_counters, inputs), builder.load(counter)
        is_mixed, total = builder.or_(parity, builder.xor(previous, first)), builder.xor(parity, previous)
        carry = builder.xor(is_mixed, total)
        second, parity = self._count_to_pair(lower_counters, inputs)
        builder.store(builder.xor(total, parity), counter)
        return carry, builder.xor(is_mixed, builder.and_(builder.xor(total, second), builder.not_(parity)))
