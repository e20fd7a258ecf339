"""Opening, verifying and describing files. Describing a file imports neither numba nor pandas."""

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING

from bpformat.api.sources import is_ptree_file, normalize_dataset_path, open_dataset_source
from bpformat.probability import document
from bpformat.typing import DatasetPath, DatasetSource, StorageOptions

if TYPE_CHECKING:
    from distributed import Client

    from bpformat.api.dataset import Dataset
    from bpformat.probability.tree import ProbabilityTree


def open(
    path: DatasetSource,
    *,
    threads: int | None = None,
    client: "Client | None" = None,
    storage_options: StorageOptions | None = None,
) -> "Dataset | ProbabilityTree":
    """Open a compressed table in any layout, or a probability tree.

    Parameters
    ----------
    path : str, path-like, list of these, or binary file object
        A file, a directory of shards, or a list of shards, each of which may be a URL. The format is detected from the
        content. A file object must stay open while the dataset is used.
    threads : int, optional
        The number of threads. The default is every core, or with `client` one per task.
    client : dask.distributed.Client, optional
        A client whose workers search the shards.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Returns
    -------
    Dataset or ProbabilityTree
        The open dataset, or the tree for a ``.ptree`` file.

    Raises
    ------
    CorruptFileError
        If the file is corrupt or was not written by bpformat.
    UnsupportedVersionError
        If the file needs a newer bpformat.
    InputError
        If the shards are incompatible.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> with bp.open("example.bitpaths") as ds:
    ...     len(ds)
    8
    """
    path = normalize_dataset_path(path, storage_options)
    if not isinstance(path, list) and is_ptree_file(path):
        from bpformat.probability.tree import ProbabilityTree

        return ProbabilityTree.load(path)
    from bpformat.api.dataset import Dataset

    return Dataset(path, threads=threads, client=client, storage_options=storage_options)


def verify(path: DatasetPath, *, storage_options: StorageOptions | None = None) -> None:
    """Check every checksum and structural invariant of a file.

    Parameters
    ----------
    path : str, path-like or list of these
        A file, a directory of shards, or a list of shards.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Raises
    ------
    CorruptFileError
        If any part of the file is corrupt.
    UnsupportedVersionError
        If the file needs a newer bpformat.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> bp.verify("example.bitpaths")
    """
    path = normalize_dataset_path(path, storage_options)
    if not isinstance(path, list) and is_ptree_file(path):
        open(path)
        return
    with closing(open_dataset_source(path)) as file:
        file.verify_checksums()
        file.verify_rows()


def read_info(path: DatasetPath, *, storage_options: StorageOptions | None = None) -> Mapping[str, object]:
    """Describe any bpformat file without reading its rows."""
    path = normalize_dataset_path(path, storage_options)
    if not isinstance(path, list) and is_ptree_file(path):
        return document.read_info(path)
    with closing(open_dataset_source(path)) as file:
        return file.get_info()
