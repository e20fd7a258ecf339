"""The functions that update a mapped file or a directory. Each is atomic, and open readers keep their snapshot."""

import dataclasses
import errno
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from bpformat._utils.filesystem import make_os_error
from bpformat._utils.parallel import resolve_thread_count
from bpformat._utils.storage import RemotePath, resolve_url, resolve_urls, to_location
from bpformat.api.sources import open_dataset_source
from bpformat.api.update.appending import append_table
from bpformat.api.update.assignment import Assignment
from bpformat.api.update.ids import (
    convert_unique_ids,
    delete_ids,
    match_ids,
    match_shards,
    require_found,
)
from bpformat.core.erasure import CategoryNames, drop_unused_values, erase_categories, select_categories
from bpformat.errors import InputError, emit_notice
from bpformat.layouts.mapped.update import begin_update
from bpformat.layouts.registry import check_readable
from bpformat.shards.manifest import find_shard_directory
from bpformat.shards.remote_append import RemoteAppend
from bpformat.shards.update import DirectoryUpdate, begin_directory_update, require_exact_promotion
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.typing import IdsLike, MissingLabels, StorageOptions, StrPath, TableLike, TargetLike, ValueArray


def append(
    path: StrPath,
    table: TableLike,
    *,
    target: TargetLike | None = None,
    missing_labels: MissingLabels | None = None,
    replace: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> ValueArray:
    """Encode a table with the file's forest and append its rows atomically.

    Parameters
    ----------
    path : str or path-like
        A file in the mapped layout, or a directory of shards.
    table : TableLike of shape (n_rows, n_columns)
        The rows, with the file's features, targets, id and kept columns.
    target : str, list of str, or array-like of shape (n_rows,) or (n_rows, n_targets), optional
        The labels, or the names of their columns if these differ from the stored names.
    missing_labels : {"error", "keep"}, optional
        With "keep", a row without a label is stored and found by searches, but does not vote. The default is "keep"
        for a file written with ``lossless=True``, else "error".
    replace : bool, default False
        Whether a row replaces the stored row that has its id, in the same commit. Like any appended row, it comes
        last. The file must have an id column.
    threads : int, optional
        The number of threads. The default is every core.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Returns
    -------
    ndarray of shape (n_rows,)
        The ids of the table's rows.

    Raises
    ------
    InputError
        If the table does not match the file, an id already exists without `replace`, or the layout is not mapped.
        The file is unchanged.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> bp.append("example.bitpaths", {"x": [2, 9], "y": ["a", "b"]})
    array([8, 9])
    """
    path, table = resolve_url(path, storage_options), resolve_urls(table, storage_options)
    with open_resolved_table(table) as resolved:
        append_to_update = partial(append_table, resolved, target, missing_labels, replace, threads)
        return _append_to_path(path, append_to_update, replace, threads)


def _append_to_path(
    path: StrPath, append_to_update: Callable[..., ValueArray], replace: bool, threads: int | None
) -> ValueArray:
    if isinstance(path, RemotePath) and not replace and path.is_dir():
        resolve_thread_count(threads)
        remote = RemoteAppend(path, threads)
        with remote.begin_shard() as update:
            ids = append_to_update(path, update, remote, remote.dataset.metadata.next_id)
        return np.asarray(ids) + remote.id_offset if remote.id_offset else ids
    with _lock_directory(path, threads) as directory:
        if directory is None:
            with begin_update(path, threads, check_readable) as update:
                ids = append_to_update(path, update, None, 0)
                update.compact_if_needed()
            return ids
        is_directory = Path(path).is_dir()
        with directory.begin_append(None if is_directory else path) as (update, id_offset):
            ids = append_to_update(directory.directory, update, directory, id_offset)
            directory.close_shards()
            update.compact_if_needed()
        return np.asarray(ids) + id_offset if is_directory and id_offset else ids


def update_rows(
    path: StrPath,
    table: TableLike,
    *,
    missing_labels: MissingLabels | None = None,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Set labels or kept columns by id, atomically. The rows keep their ids, their order and their other values.

    The old values may remain in the file until `compact`.

    Parameters
    ----------
    path : str or path-like
        A file in the mapped layout, or a directory of shards.
    table : TableLike of shape (n_rows, n_columns)
        The id column (``id`` for automatic ids), which may be a pandas index, and the columns to set.
    missing_labels : {"error", "keep"}, optional
        With "keep", a missing label removes the row's label, so that it no longer votes. The default is as in `append`.
    threads : int, optional
        The number of threads. The default is every core.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Raises
    ------
    InputError
        If an id does not exist or is repeated, a column is a feature or is not stored, a value does not fit its column,
        or the layout is not mapped. The file is unchanged.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(4), "y": list("aabb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> bp.update_rows("example.bitpaths", {"id": [3, 0], "y": ["a", "b"]})
    >>> bp.open("example.bitpaths").labels.tolist()
    ['b', 'a', 'b', 'a']
    """
    path, table = resolve_url(path, storage_options), resolve_urls(table, storage_options)
    with _lock_directory(path, threads) as directory:
        if directory is None:
            with begin_update(path, threads, check_readable) as update:
                assignment = Assignment.from_table([update.row_source], update.row_source, table, missing_labels)
                require_found(path, assignment.ids, match_ids(update.row_source, assignment.ids), "updated")
                if len(assignment.ids):
                    assignment.commit_to(update)
                update.compact_if_needed()
        else:
            assignment = Assignment.from_table(directory.dataset.sources, directory.dataset, table, missing_labels)
            require_exact_promotion(directory.dataset, assignment.metadata)
            matches = match_shards(path, directory, assignment.ids, "updated")
            directory.update_shards(
                {shard: assignment.select_rows(*match).commit_to for shard, match in matches.items()}
            )
    for message in assignment.notices:
        emit_notice(message)


def delete(
    path: StrPath, ids: IdsLike, *, threads: int | None = None, storage_options: StorageOptions | None = None
) -> None:
    """Delete rows atomically. Their bytes may remain in the file until `compact`.

    Parameters
    ----------
    path : str or path-like
        A file in the mapped layout, or a directory of shards.
    ids : scalar or array-like of shape (n_ids,)
        The ids of the rows.
    threads : int, optional
        The number of threads. The default is every core.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Raises
    ------
    InputError
        If an id does not exist or the layout is not mapped. The file is unchanged.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> bp.delete("example.bitpaths", [0, 7])
    >>> bp.open("example.bitpaths").ids
    array([1, 2, 3, 4, 5, 6])
    """
    path = resolve_url(path, storage_options)
    with _lock_directory(path, threads) as directory:
        if directory is None:
            with begin_update(path, threads, check_readable) as update:
                if len(unique_ids := convert_unique_ids(update.metadata.id_field, ids)):
                    delete_ids(path, unique_ids, update)
                update.compact_if_needed()
        else:
            unique_ids = convert_unique_ids(directory.dataset.metadata.id_field, ids)
            matches = match_shards(path, directory, unique_ids, "deleted")
            directory.update_shards({shard: partial(delete_ids, path, match.ids) for shard, match in matches.items()})


def compact(
    path: StrPath,
    *,
    erase: CategoryNames | None = None,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Rewrite a file without the codes, labels, ids and kept values of its deleted rows.

    Declared categories and class weights that no row uses are removed too, and so are the unused categories of a
    feature that is stored exactly. The trees and the codes are unchanged.

    Parameters
    ----------
    path : str or path-like
        A file in the mapped layout, or a directory of shards.
    erase : scalar, list or dict, optional
        The categories of features to replace by placeholders, or a dict of such lists by feature name. A query treats
        an erased category as unseen.
    threads : int, optional
        The number of threads. The default is every core.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Raises
    ------
    InputError
        If the layout is not mapped.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> bp.delete("example.bitpaths", 0)
    >>> bp.compact("example.bitpaths")
    >>> "deleted" in bp.open("example.bitpaths").info()["parts"]
    False
    """
    path = resolve_url(path, storage_options)
    with _lock_directory(path, threads) as directory:
        if directory is None:
            with begin_update(path, threads, check_readable) as update:
                metadata = drop_unused_values(update.metadata, update.row_source)
                model = erase_categories(metadata.model, select_categories(update.row_source, erase))
                update.rewrite(dataclasses.replace(metadata, model=model))
            return
        dataset = directory.dataset
        erased = select_categories(dataset, erase)
        # Shards share one schema, so an erasure rewrites all of them.
        shards = dataset.shards if erased or Path(path).is_dir() else [directory.find_shard(path)]
        source_by_shard = dict(zip(dataset.shards, dataset.sources, strict=True))
        metadata_by_shard = {shard: drop_unused_values(source_by_shard[shard].metadata, dataset) for shard in shards}
        del dataset, source_by_shard  # Windows cannot replace a file that is mapped.
        directory.compact_shards(metadata_by_shard, erased)


def _lock_directory(path: StrPath, threads: int | None) -> AbstractContextManager[DirectoryUpdate | None]:
    """Begin an update of the directory at `path`, or of the one whose manifest makes `path` a shard, if any."""
    resolve_thread_count(threads)
    if isinstance(path, RemotePath):
        if not path.exists():
            raise make_os_error(errno.ENOENT, path)
        raise InputError(
            f"{path} is in an object store, which cannot make this update atomic; convert it to a local file, update "
            "that and convert it back with overwrite=True. To add rows to an object, append to its directory.",
            path=path,
        )
    if to_location(path).is_dir():
        return begin_directory_update(Path(path), threads)
    with closing(open_dataset_source(path)) as file:
        if file.layout != "mapped":
            raise InputError(
                f"{path} has the {file.layout} layout, which is immutable; convert it to the mapped layout first.",
                path=path,
            )
    directory = find_shard_directory(path)
    return begin_directory_update(directory, threads) if isinstance(directory, Path) else nullcontext()
