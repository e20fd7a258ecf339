"""The numba decorators that every kernel uses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from numba.core import types
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.registry import CPUDispatcher

from bpformat._utils.compiler import CalleeCompiler, KernelCompiler
from bpformat._utils.kernel_cache import KernelCache

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., object], **options: object) -> Dispatcher:
    """Compile `function` on first use, cache it on disk, and run it without the GIL."""
    return _Kernel(function, options)


def bare_kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile a kernel that allocates no arrays. Without reference counting, it compiles and runs faster."""
    return kernel(function, _nrt=False)


def inline(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only kernels call, and inline it into them."""
    return _Callee(function, {"forceinline": True})


class _Kernel(CPUDispatcher):
    """A function that Python calls. Another kernel calls it as a `_Callee`."""

    def __init__(self, function: Callable[..., object], options: dict[str, object]) -> None:
        self._options = options
        super().__init__(function, {}, _OPTIONS | {"nogil": True} | options, KernelCompiler)
        with suppress(OSError):  # Without readable sources, each process compiles its own copy.
            self._cache = KernelCache(function)

    @property
    def _numba_type_(self) -> types.Dispatcher:
        return self._callee._numba_type_

    @functools.cached_property
    def _callee(self) -> "_Callee":
        return _Callee(self.py_func, {"forceinline": False} | self._options)


class _Callee(CPUDispatcher):
    """A function that only kernels call. It has no machine code of its own."""

    def __init__(self, function: Callable[..., object], options: dict[str, object]) -> None:
        super().__init__(function, {}, _OPTIONS | {"no_cpython_wrapper": True} | options, CalleeCompiler)

    def get_call_template(self, args: Sequence[types.Type], keywords: Mapping[str, types.Type]) -> object:
        """Compile once for all values of a constant argument, which LLVM propagates anyway."""
        return super().get_call_template([types.unliteral(arg) for arg in args], keywords)

    def add_overload(self, result: CompileResult) -> None:
        self.overloads[result.signature.args] = result
