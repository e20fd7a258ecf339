"""The functions that create a file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bpformat._utils.atomic_write import TemporaryFile, require_writable, stage_file
from bpformat._utils.filesystem import require_not_an_input
from bpformat._utils.parallel import resolve_thread_count
from bpformat._utils.progress import track_progress
from bpformat._utils.storage import Location, RemotePath, resolve_url, resolve_urls, to_location
from bpformat.api.dataset import Dataset, open_stored_table
from bpformat.api.sources import normalize_dataset_path, open_dataset_source
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.errors import InputError
from bpformat.layouts.registry import resolve_layout, write_dataset_file
from bpformat.query.exact_columns import select_exact_columns
from bpformat.shards.manifest import find_shard_directory
from bpformat.shards.row_source import ShardedRowSource
from bpformat.shards.update import begin_directory_update
from bpformat.tables.io.resolve import list_source_paths, open_resolved_table
from bpformat.training.config import TrainingConfig
from bpformat.training.pipeline import fit_and_encode
from bpformat.typing import (
    ClassWeight,
    ColumnName,
    ColumnNames,
    DatasetPath,
    ForestLike,
    Layout,
    Lossless,
    Metric,
    MissingLabels,
    Predictor,
    Scoring,
    StorageOptions,
    StrPath,
    TableLike,
    TargetLike,
    Task,
    Weights,
)

if TYPE_CHECKING:
    import pyarrow as pa
    from distributed import Client


def compress(
    table: TableLike,
    path: StrPath,
    *,
    target: TargetLike | None = None,
    task: Task | None = None,
    id: ColumnName | None = None,
    keep: ColumnNames = (),
    drop: ColumnNames = (),
    lossless: Lossless = False,
    missing_labels: MissingLabels | None = None,
    trees: int | None = None,
    depth: int | None = None,
    ratio: float | None = None,
    forest: ForestLike | None = None,
    tune: bool = False,
    tolerance: float | None = None,
    scoring: Scoring | None = None,
    class_weight: ClassWeight | None = None,
    seed: int = 0,
    k: int | None = None,
    metric: Metric | None = None,
    weights: Weights | None = None,
    predictor: Predictor | None = None,
    layout: Layout | None = None,
    metadata: Mapping[str, object] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    client: "Client | None" = None,
    storage_options: StorageOptions | None = None,
) -> Dataset:
    """Compress a table into the path bits of a forest.

    Unless `lossless` is given, feature values cannot be recovered from the file. It is not anonymous: a code retains
    the interval that each tested value lies in, which often identifies a category or a small integer exactly.

    Parameters
    ----------
    table : TableLike of shape (n_rows, n_columns)
        A DataFrame, 2-D array, sparse matrix, file path, `read_table` result or iterable of these; a directory of
        table files; a Dask DataFrame; or a lossless `Dataset`.
    path : str or path-like
        The file to write. It is created atomically.
    target : str, int, list of these, or array-like of shape (n_rows,) or (n_rows, n_targets), optional
        The names of the target columns, or the labels. Without a target, the file supports only search.
    task : {"classification", "regression"}, optional
        By default it is inferred from the labels; ambiguous labels raise an error.
    id : str or int, optional
        A column of unique keys. By default rows are numbered from 0.
    keep : str, int or list of these, default ()
        Columns that are not features, but are stored exactly and returned with neighbors.
    drop : str, int or list of these, default ()
        Columns to ignore.
    lossless : bool, str, int or list of these, default False
        If True, every column that is not in `drop` is stored exactly, and `Dataset.to_arrow` returns the table. Names
        select the features that are stored exactly. Features remain features.
    missing_labels : {"error", "keep"}, optional
        With "keep", a row without a label is stored and found by searches, but does not vote. The default is "keep"
        with ``lossless=True``, else "error".
    trees : int, optional
        The number of trees, 50 by default. A code has ``trees * depth`` bits.
    depth : int, optional
        The maximum depth of a tree, 8 by default.
    ratio : float, optional
        Selects `trees` so that ``32 * n_features / (trees * depth)`` is nearest to this value.
    forest : {"random", "extra", "boosted", "clustering"} or fitted model, optional
        The training algorithm; a fitted scikit-learn, XGBoost or LightGBM model; or another dataset's ``forest``. The
        default is "random", or "clustering" without a target.
    tune : bool, default False
        Whether to select `forest`, its shape, `predictor`, `metric`, `k` and `weights`, where they are not given, on
        validation rows.
    tolerance : float, optional
        Tune, and use the fewest bits whose score is within this margin of the best.
    scoring : str or callable, optional
        The scikit-learn scorer that tuning maximizes. The default is R² or accuracy; AUC if a class is rare, and
        balanced accuracy with ``class_weight="balanced"``.
    class_weight : "balanced" or dict, optional
        The weight of each class, in training and in votes.
    seed : int, default 0
        The random seed. The same table, options and seed give the same bytes.
    k : int, optional
        The default number of neighbors of queries: 10 unless tuned.
    metric : {"hamming", "leaf", "ercp"}, optional
        The default metric of queries: "hamming" unless tuned.
    weights : {"uniform", "distance"}, optional
        The default neighbor weighting of queries: "uniform" unless tuned.
    predictor : {"knn", "blend"}, optional
        The default predictor of queries: "knn", the paper's vote, unless tuned. "blend" also stores scores for the
        forest's leaves, and combines them with the votes by coefficients that are fitted on held-out rows.
    layout : {"mapped", "archive", "hdf5", "ercp"}, optional
        "mapped" is the default and the fastest to query, and "archive" is the smallest. The suffixes ``.h5`` and
        ``.ercp.h5`` imply "hdf5" and "ercp".
    metadata : dict, optional
        JSON-serializable values of your own, which `Dataset.info` returns.
    overwrite : bool, default False
        Whether to replace an existing file.
    threads : int, optional
        The number of threads. The default is every core.
    client : dask.distributed.Client, optional
        If given, `path` is a directory in which the workers write one shard per file or partition.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Returns
    -------
    Dataset
        The new file, open.

    Raises
    ------
    InputError
        If the table or an option is invalid.
    FileExistsError
        If `path` exists and `overwrite` is false.

    Examples
    --------
    >>> import bpformat as bp
    >>> table = {"x": range(8), "y": list("aaaabbbb")}
    >>> with bp.compress(table, "example.bitpaths", target="y", k=3, overwrite=True) as ds:
    ...     ds.predict({"x": [1, 6]})
    array(['a', 'b'], dtype=object)
    """
    table, path = resolve_urls(table, storage_options), resolve_url(path, storage_options)
    if isinstance(table, Dataset):
        table = open_stored_table(table)
    if isinstance(location := to_location(path), RemotePath) or location.is_file():
        require_not_an_input(path, list_source_paths(table))
    layout = resolve_layout(path, layout)
    config = TrainingConfig(
        target=target,
        task=task,
        id=id,
        keep=keep,
        drop=drop,
        lossless=lossless,
        missing_labels=missing_labels,
        forest=forest,
        trees=trees,
        depth=depth,
        ratio=ratio,
        class_weight=class_weight,
        seed=seed,
        k=k,
        metric=metric,
        weights=weights,
        predictor=predictor,
        metadata=metadata,
        tune=tune,
        tolerance=tolerance,
        scoring=scoring,
    )
    if layout == "ercp":
        config = config.apply_ercp_defaults()
    resolve_thread_count(threads)
    if client is not None:
        from bpformat.shards.writer import compress_shards

        compress_shards(table, path, config, layout, overwrite, threads, client)
        return Dataset(path, threads=threads, storage_options=storage_options, client=client)
    spool_directory = None if isinstance(path, RemotePath) else Path(path).parent
    with open_resolved_table(table) as source:
        require_writable(path, overwrite=overwrite)
        with (
            fit_and_encode(source, config, spool_directory=spool_directory, threads=threads) as (
                dataset_metadata,
                batches,
            ),
            _stage_output(path, overwrite, threads) as temporary_file,
        ):
            write_dataset_file(temporary_file, layout, dataset_metadata, batches, overwrite=overwrite, threads=threads)
    return Dataset(path, threads=threads, storage_options=storage_options)


def convert(
    source: DatasetPath,
    path: StrPath,
    *,
    layout: Layout | None = None,
    lossless: Lossless | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> Dataset:
    """Write a dataset in another layout, without loss unless `lossless` is given.

    Parameters
    ----------
    source : str, path-like or list of these
        A file, a directory of shards, or a list of shards.
    path : str or path-like
        The file to write. It is created atomically.
    layout : {"mapped", "archive", "hdf5", "ercp"}, optional
        By default the suffix of `path` determines it. For any other suffix, a mapped file becomes an archive and every
        other source becomes a mapped file.
    lossless : bool, str, int or list of these, optional
        False drops the values that ``compress(lossless=...)`` added, and names select those to retain. Labels, ids and
        the columns of ``keep=`` are always retained.
    overwrite : bool, default False
        Whether to replace an existing file.
    threads : int, optional
        The number of threads. The default is every core.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Returns
    -------
    Dataset
        The new file, open.

    Raises
    ------
    CorruptFileError
        If `source` is corrupt.
    FileExistsError
        If `path` exists and `overwrite` is false.

    Examples
    --------
    >>> import bpformat as bp
    >>> bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True).close()
    >>> with bp.convert("example.bitpaths", "example.h5", overwrite=True) as ds:
    ...     ds.info()["layout"]
    'hdf5'
    """
    path = resolve_url(path, storage_options)
    source = normalize_dataset_path(source, storage_options)
    with _stage_output(path, overwrite, threads, source if isinstance(source, list) else [source]) as temporary_file:
        _write_converted(source, temporary_file, layout, lossless, threads)
    return Dataset(path, threads=threads, storage_options=storage_options)


@contextmanager
def _stage_output(
    path: StrPath, overwrite: bool, threads: int | None, sources: Sequence[Location] = ()
) -> Iterator[TemporaryFile]:
    """Yield the temporary file for `path`. In a directory with a manifest, it must be valid as a shard."""
    local_sources = [source for source in sources if isinstance(source, Path)]
    if directory := find_shard_directory(path):
        if isinstance(directory, RemotePath):
            raise InputError(
                f"{path} would be a shard of {directory}, which a store cannot check atomically; "
                "use append on the directory, or choose another path.",
                path=path,
            )
        with (
            begin_directory_update(directory, threads) as update,
            update.stage_shard(Path(path), overwrite, local_sources) as temporary_file,
        ):
            yield temporary_file
        return
    # The lock keeps every update to `path` either before the read or after the rename, in case it is also a source.
    with stage_file(path, overwrite=overwrite, hold_lock=overwrite and bool(sources)) as temporary_file:
        yield temporary_file


def _write_converted(
    source: DatasetPath, output: TemporaryFile, layout: Layout | None, lossless: Lossless | None, threads: int | None
) -> None:
    """Write `source` to `output`. It is unmapped on return, because Windows cannot replace a mapped file."""
    path = output.requested_path
    with closing(open_dataset_source(source, threads)) as file:
        if hasattr(file, "would_include") and file.would_include(path):
            raise InputError(f"{path} would be one of the shards being converted; choose another path.", path=path)
        layout = resolve_layout(path, layout, "archive" if file.layout == "mapped" else "mapped")
        row_source = file.open_row_source()
        metadata, positions = row_source.metadata, list(range(len(row_source.metadata.fields)))
        batches = _track_batches(row_source)
        if lossless is not None:
            metadata, positions = select_exact_columns(metadata, lossless)
            batches = (_select_columns(batch, metadata, positions) for batch in batches)
        if file.layout in ("mapped", "shards") or lossless is not None:
            metadata = _drop_unused_categories(metadata, positions, row_source)
        write_dataset_file(output, layout, metadata, batches, overwrite=True, threads=threads)
        file.require_unmodified()


def _select_columns(batch: Batch, metadata: DatasetMetadata, positions: list[int]) -> Batch:
    columns = batch.columns
    selected = [
        field.cast_column(columns[position]) for field, position in zip(metadata.fields, positions, strict=True)
    ]
    return Batch.from_columns(batch.codes, selected, len(batch.labels))


def _drop_unused_categories(metadata: DatasetMetadata, positions: list[int], row_source: RowSource) -> DatasetMetadata:
    """Drop the categories that only deleted rows had. A lossless column retains its dtype until `compact`."""

    def iter_chunks(position: int) -> Iterator["pa.Array"]:
        return (column for [column] in row_source.iter_columns([position]))  # Segments would decode all into memory.

    return metadata.replace_fields(
        field if field.source_type else field.drop_unused_categories(iter_chunks(position))
        for field, position in zip(metadata.fields, positions, strict=True)
    )


def _track_batches(row_source: RowSource) -> Iterator[Batch]:
    with track_progress("Converting", row_source.row_count) as advance:
        for batch in (
            row_source.iter_batches_by_id() if isinstance(row_source, ShardedRowSource) else row_source.iter_batches()
        ):
            yield batch
            advance(len(batch))
