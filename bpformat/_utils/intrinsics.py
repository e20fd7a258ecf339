"""Machine instructions that numba lacks, as portable LLVM IR. None of them checks bounds.

An intrinsic is called with the numba types of its arguments, and returns its signature and an IR generator.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

ROW_LANES = 16

type Values = Sequence[ir.Value]
type CodeGenerator = Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]
type IntrinsicDefinition = tuple[Signature, CodeGenerator]

_I32 = ir.IntType(32)


class Int32Vector(types.Type):
    """A short vector of int32 with wrapping arithmetic. `>>` is an arithmetic shift."""

    def __init__(self, lane_count: int) -> None:
        self.llvm_type = ir.VectorType(_I32, lane_count)
        super().__init__(f"Int32Vector({lane_count})")


@register_model(Int32Vector)
class _Int32VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector_type: Int32Vector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _register_operator(binary_operator: Callable[..., object], instruction: str) -> None:
    """Implement an operator between a vector and either a vector or an integer."""

    @type_callable(binary_operator)
    def create_typer(context: Context) -> Callable[[types.Type, types.Type], Int32Vector | None]:
        return lambda left, right: left if isinstance(left, Int32Vector) else None

    @lower_builtin(binary_operator, Int32Vector, Int32Vector)
    @lower_builtin(binary_operator, Int32Vector, types.Integer)
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        left, right = args
        if isinstance(signature.args[1], types.Integer):
            right = broadcast_scalar(builder, context.cast(builder, right, signature.args[1], types.int32), left.type)
        return getattr(builder, instruction)(left, right)


_register_operator(operator.add, "add")
_register_operator(operator.sub, "sub")
_register_operator(operator.mul, "mul")
_register_operator(operator.and_, "and_")
_register_operator(operator.lshift, "shl")
_register_operator(operator.rshift, "ashr")


@intrinsic
def clip_lanes(_: Context, vector: Int32Vector, limit: types.Integer) -> IntrinsicDefinition:
    """Clip each lane to the range from `-limit` to `limit`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        values, maximum = args[0], broadcast_scalar(builder, args[1], vector.llvm_type)
        minimum = builder.sub(vector.llvm_type(None), maximum)
        for comparison, bound in ((">", maximum), ("<", minimum)):
            values = builder.select(builder.icmp_signed(comparison, values, bound), bound, values)
        return values

    return vector(vector, types.int32), codegen


@intrinsic
def sum_lanes(_: Context, vector: Int32Vector) -> IntrinsicDefinition:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return call_llvm_intrinsic(builder, f"llvm.vector.reduce.add.v{vector.llvm_type.count}i32", _I32, *args)

    return types.int32(vector), codegen


@intrinsic
def gather_lanes(_: Context, tables: types.Array, indices: types.BaseTuple) -> IntrinsicDefinition:
    """Load `tables[lane, indices[lane] % size]` into each lane. `tables` is int32[lanes, size], size a power of two."""
    vector = Int32Vector(len(indices))

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        values = vector.llvm_type(None)
        for lane, pointer in enumerate(_get_lane_pointers(context, builder, tables, *args)):
            values = builder.insert_element(values, builder.load(pointer), _I32(lane))
        return values

    return vector(tables, indices), codegen


@intrinsic
def scatter_lanes(
    _: Context, tables: types.Array, indices: types.BaseTuple, vector: Int32Vector
) -> IntrinsicDefinition:
    """Store each lane in the element from which `gather_lanes` loads it."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        for lane, pointer in enumerate(_get_lane_pointers(context, builder, tables, *args[:2])):
            builder.store(builder.extract_element(args[2], _I32(lane)), pointer)

    return types.void(tables, indices, vector), codegen


def create_row_accessors(lane_count: int) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Return the intrinsics that load and store a row of an int32[n, lane_count] matrix as a vector."""
    vector_type = Int32Vector(lane_count)

    def get_row_pointer(context: BaseContext, builder: ir.IRBuilder, matrix: types.Array, args: Values) -> ir.Value:
        data = context.make_array(matrix)(context, builder, args[0]).data
        return builder.gep(builder.bitcast(data, vector_type.llvm_type.as_pointer()), [args[1]])

    @intrinsic
    def load_vector(_: Context, matrix: types.Array, row: types.Integer) -> IntrinsicDefinition:
        def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            return builder.load(get_row_pointer(context, builder, matrix, args), align=4)

        return vector_type(matrix, types.intp), codegen

    @intrinsic
    def store_vector(_: Context, matrix: types.Array, row: types.Integer, vector: Int32Vector) -> IntrinsicDefinition:
        def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
            builder.store(args[2], get_row_pointer(context, builder, matrix, args), align=4)

        return types.void(matrix, types.intp, vector), codegen

    return load_vector, store_vector


load_row, store_row = create_row_accessors(ROW_LANES)


@intrinsic
def get_bit_length(_: Context, value: types.Integer) -> IntrinsicDefinition:
    """Return the bit length of `value`, interpreted as a uint64."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        word_type = args[0].type
        leading_zeros = call_llvm_intrinsic(builder, "llvm.ctlz.i64", word_type, args[0], cgutils.false_bit)
        return builder.sub(word_type(64), leading_zeros)

    return types.int64(types.int64), codegen


@intrinsic
def count_ones(_: Context, word: types.Integer) -> IntrinsicDefinition:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Context, word: types.Integer) -> IntrinsicDefinition:
    """Return the index of the lowest set bit of `word`, which must not be 0."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.uint64), codegen


@intrinsic
def compare_greater_equal(
    _: Context, floats: types.Array, word_index: types.Integer, bound: types.Float
) -> IntrinsicDefinition:
    """Return a bit mask of `floats[64 * word_index :][:64] >= bound`. NaN compares false."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        data = context.make_array(floats)(context, builder, args[0]).data
        vector_type = ir.VectorType(data.type.pointee, 64)
        values = builder.load(builder.gep(builder.bitcast(data, vector_type.as_pointer()), [args[1]]), align=1)
        flags = builder.fcmp_ordered(">=", values, broadcast_scalar(builder, args[2], vector_type))
        return builder.bitcast(flags, ir.IntType(64))

    return types.uint64(floats, types.intp, floats.dtype), codegen


def broadcast_scalar(builder: ir.IRBuilder, value: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    """Emit a vector that has `value` in every lane."""
    vector = builder.insert_element(vector_type(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, vector_type.count)(None))


def call_llvm_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _get_lane_pointers(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, tables: ir.Value, indices: ir.Value
) -> list[ir.Value]:
    array = context.make_array(array_type)(context, builder, tables)
    size = builder.extract_value(array.shape, 1)
    mask = builder.sub(size, size.type(1))
    return [
        builder.gep(builder.gep(array.data, [builder.mul(size, size.type(lane))]), [builder.and_(index, mask)])
        for lane, index in enumerate(cgutils.unpack_tuple(builder, indices))
    ]
