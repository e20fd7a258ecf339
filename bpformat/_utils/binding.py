"""Calling a kernel without numba's type dispatch, which takes longer than a kernel that handles one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba.core.dispatcher import Dispatcher


def bind_kernel(kernel: Dispatcher, *arguments: object, examples: tuple[object, ...] = ()) -> Callable[..., Any]:
    """Return the kernel as compiled for `arguments` and then `examples`, with `arguments` applied.

    The result does not check its arguments: each must have the dtype, dimensions and memory order of its example.
    """
    signature = tuple(map(kernel.typeof_pyval, (*arguments, *examples)))
    overload = kernel.overloads.get(signature)  # `compile` takes numba's global lock even if it has nothing to do.
    return partial(overload.entry_point if overload else kernel.compile(signature), *arguments)
