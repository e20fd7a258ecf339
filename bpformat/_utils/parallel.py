"""The shared thread pool. numba's own pool aborts under concurrent calls and after a fork."""

import functools
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bpformat._utils.validation import validate_integer

_THREAD_NAME_PREFIX = "bpformat-worker"


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or for None the number of CPUs available to this process."""
    if threads is not None:
        return validate_integer("threads", threads, 1)
    return min([os.process_cpu_count() or 1, *read_cpu_quotas()])


@functools.cache
def read_cpu_quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """Return the CPU quotas, rounded up, of this process's Linux control groups and their ancestors."""
    # joblib.cpu_count reads only the root group, and importing it would slow every start.
    quotas: list[int] = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # Version 1 or 2.
            for ancestor in (Path(group), *Path(group).parents):
                directory = root / "sys/fs/cgroup" / controllers / ancestor.relative_to("/")
                with suppress(OSError, ValueError):  # No limit is "max" or -1.
                    quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                    quotas += [math.ceil(quota / period)] if quota > 0 else []
    return tuple(quotas)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None
) -> Iterator[Result]:
    """Apply `function` to `items` on threads: lazily, in order, and with a bounded number of pending results.

    Keep each call near 100 ms, because KeyboardInterrupt waits for the running ones.
    """
    thread_count, iterator = resolve_thread_count(threads), iter(items)
    lookahead = list(itertools.islice(iterator, 2))
    # A nested call runs serially, because a worker that waits for other workers can deadlock.
    is_serial = (
        thread_count == 1 or len(lookahead) < 2 or threading.current_thread().name.startswith(_THREAD_NAME_PREFIX)
    )
    items = itertools.chain(iter(lookahead), iterator)
    del lookahead  # The list iterator frees the first items once they are consumed.
    if is_serial:
        yield from map(function, items)
    else:
        yield from _get_pool(thread_count).map(function, items, buffersize=thread_count + 1)


def run_parallel[Item](function: Callable[[Item], object], items: Iterable[Item], threads: int | None) -> None:
    """Call `function` on each item on threads, and discard the results."""
    deque(map_parallel(function, items, threads), maxlen=0)


class _ThreadPool(ThreadPoolExecutor):
    """A pool that runs tasks in the calling thread once the main thread has exited, which stops every executor."""

    def submit[**Parameters, Result](
        self, function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Future[Result]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
        future = Future[Result]()
        future.set_result(function(*args, **kwargs))
        return future


@functools.cache
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    return _ThreadPool(thread_count, thread_name_prefix=_THREAD_NAME_PREFIX)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # A child inherits the pool but none of its threads.
