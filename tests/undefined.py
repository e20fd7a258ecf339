"""A pytest plugin that traps on signed overflow or an out-of-range shift count in a kernel.

LLVM assumes that neither happens, so a kernel that relies on either may be correct on one CPU and wrong on another.
Use it with an empty cache: NUMBA_CACHE_DIR=$(mktemp -d) pytest -p tests.undefined
"""

from llvmlite import ir
from numba.core import cgutils


def emit_trap_if(builder, condition):
    """Trap through a function call, because a branch would split a basic block that numba is still building."""
    module = builder.module
    if "trap_if" not in module.globals:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(1)]), "trap_if")
        function.linkage = "internal"
        body = ir.IRBuilder(function.append_basic_block())
        with body.if_then(function.args[0], likely=False):
            body.call(cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), []), "llvm.trap"), [])
        body.ret_void()
    builder.call(module.globals["trap_if"], [condition])


def add_overflow_check(operation):
    emit_unchecked = getattr(ir.IRBuilder, operation)

    def emit_with_check(builder, left, right, name="", flags=()):
        if "sh" in operation and isinstance(left.type, ir.IntType):
            emit_trap_if(builder, builder.icmp_unsigned(">=", right, left.type(left.type.width)))
        elif "nsw" in flags:
            result_and_flag = getattr(builder, f"s{operation}_with_overflow")(left, right)
            emit_trap_if(builder, builder.extract_value(result_and_flag, 1))
        return emit_unchecked(builder, left, right, name, flags)

    return emit_with_check


for operation in ("add", "sub", "mul", "shl", "lshr", "ashr"):
    setattr(ir.IRBuilder, operation, add_overflow_check(operation))
