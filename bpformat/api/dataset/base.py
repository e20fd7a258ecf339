"""The snapshot behind a dataset: opening, refreshing, closing and describing it."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from bpformat._utils.parallel import resolve_thread_count
from bpformat._utils.storage import RemotePath, resolve_urls
from bpformat.api.display import format_html, format_task
from bpformat.api.sources import create_engine, normalize_dataset_path, open_dataset_source
from bpformat.core.model import Model
from bpformat.errors import CorruptFileError, InputError
from bpformat.layouts.base import DatasetFile
from bpformat.query import results
from bpformat.query.engine import QueryEngine
from bpformat.tables.frames import build_frame
from bpformat.typing import (
    DatasetInfo,
    DatasetPath,
    DatasetSource,
    StorageOptions,
    StrPath,
    TableLike,
    ValueArray,
)

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client


class _State(NamedTuple):
    """One commit of a dataset. A call reads `Dataset._state` once, and its references keep that commit open."""

    file: DatasetFile
    engine: QueryEngine | None
    """None once the dataset is closed."""


class DatasetBase:
    """The state that the other bases of `Dataset` query."""

    def __init__(
        self,
        path: DatasetSource,
        *,
        threads: int | None = None,
        client: "Client | None" = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        resolve_thread_count(threads)
        path = normalize_dataset_path(path, storage_options)
        self.threads, self._client = threads, client
        # Absolute, so that `refresh` and unpickling work from any working directory.
        self._source = _map_paths(_make_absolute, path)
        self._storage_options = path.options if isinstance(path, RemotePath) else storage_options
        self._state_lock = threading.RLock()  # Serializes `refresh` and `close`. Queries take no lock.
        self._state = _load_state(open_dataset_source(path, threads, is_remote=client is not None), client)

    def __len__(self) -> int:
        return self._state.file.description["rows"]

    def __repr__(self) -> str:
        file = self._state.file
        content = f"{file.description['rows']:,} rows, {format_task(file.description)}"
        shape = "{trees} trees of depth {depth}".format_map(file.description)
        return f"<Dataset {str(file.path)!r}: {content}, {file.layout}, {shape}>"

    def _repr_html_(self) -> str | None:
        return None if self._state.engine is None else format_html(repr(self), self.info())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[type[Self], object, str, int | None]]:
        # A pickle may be written to a file.
        source = _map_paths(
            lambda path: path.hide_credentials() if isinstance(path, RemotePath) else path, self._source
        )
        return _reopen_dataset, (type(self), source, self._state.file.commit_id, self.threads)

    def close(self) -> None:
        """Release the file once running calls have ended. Arrays that were returned remain valid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.close()
        """
        with self._state_lock:
            self._state = self._state._replace(engine=None)

    def refresh(self) -> None:
        """Advance to the latest commit. Until then, updates to the file do not affect this snapshot.

        Calls that are running finish on the previous commit.

        Raises
        ------
        CorruptFileError
            If the file is now corrupt.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> bp.delete("example.bitpaths", 0)
        >>> len(ds)
        8
        >>> ds.refresh()
        >>> len(ds)
        7
        """
        with self._state_lock:
            source = _map_paths(_make_absolute, self._source)  # A `RemotePath` that was read is bound to that version.
            file = open_dataset_source(source, self.threads, is_remote=self._client is not None)
            if _is_current(self._state, file):
                file.close()
            else:
                self._state = _load_state(file, self._client)

    def info(self) -> DatasetInfo:
        """Describe the file's columns and settings, the sizes of its components, and its compression ratios.

        Returns
        -------
        DatasetInfo
            A JSON-serializable dict.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> info = ds.info()
        >>> info["rows"], info["task"], info["code_bits"]
        (8, 'classification', 400)
        """
        state = self._state
        state.file.require_unmodified()
        return state.file.get_info()

    @property
    def forest(self) -> Model:
        """The forest and its schema. Pass it as ``forest=`` to give another file the same codes.

        Returns
        -------
        Model
            It has the attributes ``trees`` and ``depth``.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.forest.trees, ds.forest.depth
        (50, 8)
        """
        return self._engine.metadata.model

    @property
    def ids(self) -> ValueArray:
        """The ids of the stored rows, in insertion order.

        Returns
        -------
        ndarray of shape (n_rows,)
            A read-only array.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.ids
        array([0, 1, 2, 3, 4, 5, 6, 7])
        """
        return self._engine.ids

    @property
    def labels(self) -> ValueArray | None:
        """The labels of the stored rows.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets), or None
            A read-only array, or None if the file has no target.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.labels[3:5]
        array(['a', 'b'], dtype=object)
        """
        return self._engine.labels

    @property
    def kept(self) -> "pd.DataFrame":
        """The columns that are stored exactly and are not features, such as those named in ``keep=``.

        Returns
        -------
        DataFrame of shape (n_rows, n_kept)
            The exact values, indexed by id and in the order of `ids`. The index is named as `update_rows` expects.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": [1, 2], "note": ["a", "b"]}, "example.bitpaths", keep="note", overwrite=True)
        >>> ds.kept["note"].tolist()
        ['a', 'b']
        """
        import pandas as pd

        engine = self._engine
        positions = sorted(set(engine.metadata.kept_columns).difference(engine.metadata.exact_features.values()))
        index = pd.Index(engine.ids, name=results.get_id_name(engine.metadata))
        return build_frame(results.read_columns(engine.row_reader, positions), len(index)).set_axis(index)

    @property
    def classes(self) -> ValueArray | list[ValueArray] | None:
        """The sorted classes, in the order of the columns of `predict_proba`.

        Returns
        -------
        ndarray of shape (n_classes,), list of these, or None
            A list for several targets, and None unless the task is classification.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.classes
        array(['a', 'b'], dtype=object)
        """
        return self._engine.classes

    def _resolve_urls[Rows: TableLike | None](self, rows: Rows) -> Rows:
        """Apply this dataset's storage options to query rows that are given by URL."""
        return rows if self._storage_options is None else cast(Rows, resolve_urls(rows, self._storage_options))

    @property
    def _engine(self) -> QueryEngine:
        """The engine of the current state. Each call must read this property only once."""
        file, engine = self._state
        if engine is None:
            raise InputError(f"{file.path} has been closed; open it again.", path=file.path)
        file.require_unmodified()
        return engine


def _load_state(file: DatasetFile, client: "Client | None") -> _State:
    try:
        engine = create_engine(file, client)
    except BaseException:
        file.close()
        raise
    # Reference counting closes the file when neither the dataset nor a running call uses its rows.
    weakref.finalize(engine.row_reader, file.close)
    return _State(file, engine)


def _is_current(state: _State, latest_file: DatasetFile) -> bool:
    """Return whether `state`, with its caches, can serve the commit of `latest_file`."""
    try:
        state.file.require_unmodified()
    except CorruptFileError:
        return False
    is_same_commit = (state.file.commit_id, state.file.inodes) == (latest_file.commit_id, latest_file.inodes)
    return is_same_commit and state.engine is not None


def _map_paths[Item: StrPath, Result](
    function: Callable[[Item], Result], source: Item | list[Item]
) -> Result | list[Result]:
    return list(map(function, source)) if isinstance(source, list) else function(source)


def _make_absolute(path: StrPath) -> StrPath:
    if isinstance(path, RemotePath):
        return path.absolute()
    return os.path.abspath(path)  # noqa: PTH100, because a symlink must not be resolved


def _reopen_dataset[T: DatasetBase](dataset_type: type[T], path: DatasetPath, commit_id: str, threads: int | None) -> T:
    dataset = dataset_type(path, threads=threads)
    if dataset._state.file.commit_id != commit_id:
        dataset.close()
        raise InputError(f"{path} has changed since this Dataset was pickled; open it again to use its new state.")
    return dataset
