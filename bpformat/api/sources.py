"""Resolution of a dataset path to open files and a query engine. Only `create_engine` imports numba."""

import os
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, cast

from bpformat._utils.filesystem import open_for_reading
from bpformat._utils.storage import Location, resolve_url, to_location
from bpformat._utils.storage.paths import FileObjectPath
from bpformat.errors import InputError
from bpformat.layouts.base import DatasetFile
from bpformat.layouts.registry import open_dataset_file
from bpformat.probability.document import MAGIC_BYTES, is_ptree
from bpformat.typing import DatasetPath, DatasetSource, StorageOptions, StrPath

if TYPE_CHECKING:
    from distributed import Client

    from bpformat.query.engine import QueryEngine


def normalize_dataset_path(
    source: DatasetSource, storage_options: StorageOptions | None = None
) -> Location | list[Location]:
    if isinstance(source, str | os.PathLike):
        return to_location(resolve_url(source, storage_options))
    if hasattr(source, "read"):
        return FileObjectPath(cast("IO[bytes]", source))
    paths = list(source) if isinstance(source, Iterable) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"Expected a path or a list of paths, got a {type(source).__name__}.")
    return [to_location(resolve_url(path, storage_options)) for path in cast(list[StrPath], paths)]


def is_ptree_file(path: Location) -> bool:
    if path.is_dir():
        return False
    with open_for_reading(path) as file:
        return is_ptree(file.read(MAGIC_BYTES) or b"")


def open_dataset_source(source: DatasetPath, threads: int | None = None, *, is_remote: bool = False) -> DatasetFile:
    """Open a file, a directory of shards or a list of shards. With `is_remote`, Dask workers will read the rows."""
    path = normalize_dataset_path(source)
    if not isinstance(path, list) and not path.is_dir():
        if is_ptree_file(path):
            raise InputError(f"{path} is a probability tree, not a compressed table.", path=path)
        if not is_remote:
            return open_dataset_file(path, threads)
        path = [path]
    from bpformat.shards.shard_set import ShardSet

    if isinstance(path, list):
        return ShardSet(path, threads, is_remote=is_remote)
    return ShardSet.from_directory(path, threads, is_remote=is_remote)


def create_engine(file: DatasetFile, client: "Client | None" = None) -> "QueryEngine":
    """Create the engine of an open dataset, which must have been opened with `is_remote` if there is a `client`."""
    from bpformat.query.engine import QueryEngine
    from bpformat.query.local_backend import LocalBackend

    if client is None:
        return QueryEngine(LocalBackend(file.open_row_source()))
    from bpformat.shards.client import RemoteBackend
    from bpformat.shards.shard_set import ShardSet

    assert isinstance(file, ShardSet)
    return QueryEngine(RemoteBackend(file.open_remote_reader(client)))


def list_file_paths(file: DatasetFile) -> list[StrPath]:
    """List the files that an open dataset consists of."""
    return [shard.path for shard in file.shards] if hasattr(file, "shards") else [file.path]
