"""Removal of temporary files on SIGTERM and SIGHUP, whose default action skips `finally` blocks."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]

_process_id_by_path: dict[Path, int] = {}  # A forked child must not remove its parent's files.


@contextmanager
def remove_on_termination(*paths: Path) -> Iterator[None]:
    """Remove `paths` if a signal terminates the process during the block. An application's handlers are kept."""
    default_signals = [number for number in _SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    _process_id_by_path.update(dict.fromkeys(paths, os.getpid()))
    try:
        for number in default_signals:
            with suppress(ValueError):  # Only the main thread can set a handler.
                signal.signal(number, _terminate)
        yield
    finally:
        for number in default_signals:
            if signal.getsignal(number) is _terminate:
                with suppress(ValueError):
                    signal.signal(number, signal.SIG_DFL)
        for path in paths:
            del _process_id_by_path[path]


def _terminate(signal_number: int, frame: FrameType | None) -> None:
    for path, process_id in _process_id_by_path.copy().items():
        if process_id == os.getpid():
            with suppress(OSError):
                path.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # Process 1 of a container ignores the default action.
