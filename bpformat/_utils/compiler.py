"""numba's compiler without the work that it repeats, which would more than double the time to compile a kernel.

numba optimizes and emits machine code for each function, and again for every direct or indirect caller. Here a callee
remains LLVM IR until it is linked into a kernel that Python calls.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from llvmlite import binding, ir
from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_machinery import PassManager
from numba.core.datamodel import DataModelManager, models, register_default
from numba.core.targetconfig import ConfigStack
from numba.core.types.functions import BaseFunction
from numba.core.typing import Context, Signature

from bpformat._utils.garbage_collection import pause_garbage_collection
from bpformat._utils.progress import report_compilation

# For closures, `with`, `literally`, `literal_unroll`, `isinstance`, fused array expressions and diagnostics.
_UNUSED_PASSES = {
    "WithLifting",
    "InlineClosureLikes",
    "FindLiterallyCalls",
    "LiteralUnroll",
    "LiteralPropagationSubPipelinePass",
    "NopythonRewrites",
    "AnnotateTypes",
    "DumpParforDiagnostics",
}


class _KernelLibrary(JITCodeLibrary):
    """The code of a kernel. Only reference counts need numba's preliminary module pass, which prunes them."""

    has_reference_counts: bool

    def add_ir_module(self, module: ir.Module) -> None:
        if module.name == "wrapper":  # It only calls CPython to unbox the arguments, but may be most of the code.
            for function in module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:  # numba builds a pass pipeline for each declaration too.
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        if self.has_reference_counts:
            super()._optimize_final_module()
        else:
            passes, builder = self._codegen._module_pass_manager()
            passes.run(self._final_module, builder)


class _CalleeLibrary(_KernelLibrary):
    """The IR of a function, to be linked into its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    """Compiles a function that Python calls."""

    library_class = _KernelLibrary

    def define_pipelines(self) -> list[PassManager]:
        library = self.state.library = self.library_class(self.state.targetctx.codegen(), self.state.func_id.func_name)
        library.has_reference_counts = self.state.flags.nrt
        library.enable_object_caching()
        [pipeline] = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].__name__ not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        report_compilation()
        with pause_garbage_collection(), _memoize_call_types():
            return super().compile_extra(function)


class CalleeCompiler(KernelCompiler):
    """Compiles a function that kernels call."""

    library_class = _CalleeLibrary

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Callers use the entry point only as the key of the implementation.
        result.target_context.insert_user_function(result.fndesc, result.fndesc, [result.library])
        return result._replace(entry_point=result.fndesc)


class _NamedTupleModel(models.TupleModel):
    """Passes a tuple as one LLVM value. numba would unpack and repack every field of every array at each call."""

    def get_argument_type(self) -> ir.Type:
        return self.get_value_type()

    def as_argument(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value

    from_argument = as_argument


@register_default(types.NamedTuple)
def _create_tuple_model(manager: DataModelManager, tuple_type: types.NamedTuple) -> models.TupleModel:
    is_bpformat_type = tuple_type.instance_class.__module__.startswith("bpformat.")
    return (_NamedTupleModel if is_bpformat_type else models.TupleModel)(manager, tuple_type)


_resolve_call_type = BaseFunction.get_call_type
_resolved_calls: dict[tuple[object, ...], tuple[Signature, object]] = {}


def _get_call_type(
    function: BaseFunction, context: Context, args: Sequence[types.Type], keywords: Mapping[str, types.Type]
) -> Signature:
    key = function, ConfigStack().top().nrt, *args, *dict(keywords).items()
    if key not in _resolved_calls:
        signature = _resolve_call_type(function, context, args, keywords)
        _resolved_calls[key] = signature, function.get_impl_key(signature)
    signature, implementation = _resolved_calls[key]
    function._impl_keys[signature.args] = implementation
    return signature


@contextmanager
def _memoize_call_types() -> Iterator[None]:
    """Resolve each operator once per argument types. numba's compiler lock hides the patch from other compilations."""
    previous, BaseFunction.get_call_type = BaseFunction.get_call_type, _get_call_type
    try:
        yield
    finally:
        BaseFunction.get_call_type = previous
