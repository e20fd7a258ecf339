"""Control of the cyclic garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_pauses: list[bool] = []
"""One item for each running `pause_garbage_collection`: whether collection was enabled before the first."""


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable automatic collection until every thread has left its block."""
    with _lock:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()
