"""An open dataset and its queries."""

from bpformat.api.dataset.checks import ChecksMixin
from bpformat.api.dataset.prediction import PredictionMixin
from bpformat.api.dataset.search import SearchMixin
from bpformat.api.dataset.values import ValuesMixin
from bpformat.query.exact_columns import select_exact_columns
from bpformat.query.export import Export
from bpformat.tables.table import Table


class Dataset(SearchMixin, PredictionMixin, ValuesMixin, ChecksMixin):
    """A snapshot of a compressed table, as returned by `bpformat.open` and `bpformat.compress`.

    Parameters
    ----------
    path : str, path-like, list of these, or binary file object
        A file, a directory of shards, or a list of shards.
    threads : int, optional
        The number of threads. The default is every core, or with `client` one per task.
    client : dask.distributed.Client, optional
        A client whose workers search the shards.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Raises
    ------
    CorruptFileError
        If the file is corrupt or was not written by bpformat.
    UnsupportedVersionError
        If the file needs a newer bpformat.

    Examples
    --------
    >>> import bpformat as bp
    >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
    >>> ds
    <Dataset 'example.bitpaths': 8 rows, classification of 'y', mapped, 50 trees of depth 8>
    """


def open_stored_table(dataset: Dataset) -> Table:
    """Return the source table of a dataset, or raise `InputError` if a feature is not stored exactly."""
    engine = dataset._engine
    select_exact_columns(engine.metadata, lossless=True)
    return Export(engine).to_table(dataset._state.file.path)
