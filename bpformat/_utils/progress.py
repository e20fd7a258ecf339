"""Progress on standard error, if it is a terminal. Progress bars are disabled unless the CLI enables them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_is_enabled = ContextVar("progress_enabled", default=False)


@contextlib.contextmanager
def enable_progress() -> Iterator[None]:
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


@contextlib.contextmanager
def track_progress(label: str, total: int | None = None, unit: str = "rows") -> Iterator[Callable[[int], object]]:
    """Yield a callback that advances the progress bar by an increment. The bar appears after one second."""
    if not (_is_enabled.get() and _is_terminal()):
        yield lambda increment: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=f" {unit}", unit_scale=True, delay=1, leave=False) as bar:
        yield bar.update


@functools.cache
def report_compilation() -> None:
    """Explain the delay of compiling kernels, once per process."""
    if _is_terminal():
        from tqdm import tqdm

        tqdm.write("bpformat: compiling kernels; later runs load them from a cache.", sys.stderr, nolock=True)


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except AttributeError, ValueError:  # An application may replace, remove or close the stream.
        return False
