"""The interface to Dask, which schedules the tasks and retries those whose worker dies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bpformat._utils.optional import import_extra
from bpformat._utils.progress import track_progress
from bpformat.errors import Error, InputError

if TYPE_CHECKING:
    from distributed import Client, Future

_WORKER_POLL_SECONDS = 1


@contextmanager
def connect_client(address: str | None) -> Iterator["Client | None"]:
    """Yield a client of the scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    try:
        client = import_extra("distributed", "dask").Client(address, set_as_default=False)
    except ValueError as error:
        raise InputError(f"{address!r} is not a scheduler address ({error}); expected tcp://HOST:PORT.") from None
    with client:
        yield client


def validate_client(client: object) -> None:
    if not isinstance(client, import_extra("distributed", "dask").Client):
        raise InputError(f"client must be a dask.distributed.Client, got {client!r:.60}; pass Client(address).")


def run_with_affinity[Result](client: "Client", tasks: Mapping[int, Callable[[], Result]]) -> list[Result]:
    """Run the tasks and return their results in order. Tasks with the same key prefer the same worker."""
    addresses = sorted(client.nthreads())
    affinity = {key: addresses[key % len(addresses)] for key in tasks if addresses}
    futures = {
        key: client.submit(task, pure=False, workers=affinity.get(key), allow_other_workers=key in affinity)
        for key, task in tasks.items()
    }
    # Despite allow_other_workers, Dask never schedules a task that found no worker at all on a new worker.
    while not _wait_for_futures(list(futures.values())):
        live_addresses = client.nthreads()
        for key in [key for key, address in affinity.items() if address not in live_addresses]:
            del affinity[key]
            futures[key].release()
            futures[key] = client.submit(tasks[key], pure=False)
    return gather_results(client, list(futures.values()))


def _wait_for_futures(futures: Sequence["Future"]) -> bool:
    """Return whether all futures finished or one failed, or False after waiting `_WORKER_POLL_SECONDS` for one."""
    for future in futures:
        if future.status != "finished":
            try:
                if future.exception(_WORKER_POLL_SECONDS):
                    break
            except TimeoutError:
                return False
    return True


def gather_results(client: "Client", futures: Sequence["Future"], progress_label: str | None = None) -> list[Any]:
    """Return the results in order. The first failure cancels the other tasks."""
    from distributed import KilledWorker, as_completed

    try:
        if progress_label:
            with track_progress(progress_label, len(futures), "partitions") as advance:
                for future in as_completed(futures, loop=client.loop):
                    if future.status != "finished":
                        future.result()
                    advance(1)
        return client.gather(list(futures))
    except KilledWorker:
        raise Error(
            "A task repeatedly lost its worker, probably because it ran out of memory; "
            "give the workers more memory, or use smaller partitions."
        ) from None
    finally:
        for future in futures:
            future.release()
