"""Writes a directory of shards on a Dask cluster in three passes: profile, sample and encode."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bpformat._utils.storage import Location, RemotePath
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError
from bpformat.layouts.registry import write_dataset_file
from bpformat.shards.cluster import gather_results, validate_client
from bpformat.shards.profiling import (
    PartitionProfile,
    StoredColumns,
    plan_sampling,
    profile_partition,
    sample_partition,
    unify_fields,
)
from bpformat.shards.shard_set import ShardSet
from bpformat.shards.write_run import begin_write_run, validate_output_directory
from bpformat.tables.ids import require_unique_ids
from bpformat.tables.inference.conformance import iter_conformed_chunks
from bpformat.tables.inference.targets import infer_task
from bpformat.tables.io.resolve import list_partitions, resolve_table
from bpformat.tables.table import Partition, Table
from bpformat.training.config import TrainingConfig
from bpformat.training.pipeline import encode_chunks, fit_and_encode
from bpformat.training.sampling import limit_sample_size
from bpformat.typing import Layout, StrPath, TableLike

if TYPE_CHECKING:
    from distributed import Client

_MIN_SAMPLE_ROWS = 1 << 14  # A fitted forest needs no sample, but the task is inferred from it.


def compress_shards(
    table: TableLike,
    path: StrPath,
    config: TrainingConfig,
    layout: Layout,
    overwrite: bool,
    threads: int | None,
    client: "Client",
) -> None:
    """Train one model on a sample of all partitions, and write one shard for each non-empty partition."""
    validate_client(client)
    # `abspath` does not resolve symlinks.
    directory = path if isinstance(path, RemotePath) else Path(os.path.abspath(path))  # noqa: PTH100
    validate_output_directory(directory, overwrite)
    columns, partitions = StoredColumns.from_config(config), list_partitions(table)
    results = _map_partitions(client, "Reading", partitions, profile_partition, columns, [()] * len(partitions))
    partitions = [partition for partition, profile in zip(partitions, results, strict=True) if profile]
    if not (profiles := [profile for profile in results if profile]):
        raise InputError("The table is empty; it needs at least one row.")
    metadata = _fit_metadata(client, partitions, profiles, columns, config, threads)
    with begin_write_run(directory, overwrite) as run:
        paths = [run.get_shard_path(index, layout) for index in range(len(partitions))]
        arguments = [
            (path, layout, profile.row_count, threads or 1) for path, profile in zip(paths, profiles, strict=True)
        ]
        _map_partitions(client, "Encoding", partitions, _write_shard, metadata, arguments)
        shard_set = ShardSet(paths, threads, is_remote=True)
        if metadata.id:
            shard_set.open_remote_reader(client)  # Rejects an id that is in two shards.
        shard_set.close()
        run.commit(paths, shard_set.commit_id)


def _map_partitions[Result](
    client: "Client",
    progress_label: str,
    partitions: Sequence[Partition],
    function: Callable[..., Result],
    shared_argument: object,
    arguments: Sequence[tuple[object, ...]],
) -> list[Result]:
    """Run `function(table, shared_argument, *arguments[index])` for each partition. `shared_argument` is sent once."""
    from dask import delayed

    shared = delayed(shared_argument, traverse=False, pure=False)
    tasks = [
        delayed(partial(_run_on_partition, function, name, task_arguments), pure=False)(source, shared)
        for (name, source), task_arguments in zip(partitions, arguments, strict=True)
    ]
    return gather_results(client, client.compute(tasks), progress_label)


def _run_on_partition[Result](
    function: Callable[..., Result], name: str, arguments: tuple[object, ...], source: Any, shared_argument: object
) -> Result:
    try:
        return function(source() if callable(source) else resolve_table(source), shared_argument, *arguments)
    except InputError as error:
        raise InputError(f"{name}: {error}", path=error.path) from None


def _fit_metadata(
    client: "Client",
    partitions: list[Partition],
    profiles: list[PartitionProfile],
    columns: StoredColumns,
    config: TrainingConfig,
    threads: int | None,
) -> DatasetMetadata:
    fields = unify_fields(profiles)
    sample_size = limit_sample_size(max(config.sample_row_count, _MIN_SAMPLE_ROWS), profiles[0].column_count)
    plan = plan_sampling(profiles, columns, sample_size)
    seeds = [([config.seed % 2**64, index],) for index in range(len(partitions))]
    samples = _map_partitions(client, "Sampling", partitions, sample_partition, plan, seeds)
    with fit_and_encode(iter(samples), config, threads=threads) as (metadata, _):
        targets, others = fields[: len(metadata.targets)], fields[len(metadata.targets) :]
        id_field = others.pop(0) if metadata.id else None
        has_missing_labels = any(profile.has_missing_labels for profile in profiles)
        return replace(
            metadata, targets=tuple(targets), id=id_field, kept=tuple(others), missing_labels=has_missing_labels
        )


def _write_shard(
    table: Table, metadata: DatasetMetadata, path: Location, layout: Layout, row_count: int, threads: int
) -> None:
    metadata = replace(metadata, next_id=0 if metadata.id else row_count, source_bytes=table.source_bytes)
    model = metadata.model
    chunks = iter_conformed_chunks(
        table,
        model.schema,
        model.used_features,
        targets=metadata.targets,
        id=metadata.id,
        kept=metadata.kept,
        keeps_missing_labels=metadata.missing_labels,
    )
    batches = _validate_batches(encode_chunks(model, chunks, 0, row_count, threads), metadata, row_count)
    # Writes are atomic, so an existing file is the complete result of an earlier attempt at this task.
    with suppress(FileExistsError):
        write_dataset_file(path, layout, metadata, batches, overwrite=False, threads=threads)


def _validate_batches(batches: Iterator[Batch], metadata: DatasetMetadata, expected_row_count: int) -> Iterator[Batch]:
    """Check the rows that were not in the sample."""
    row_count, id_chunks = 0, []
    for batch in batches:
        infer_task(metadata.task, metadata.targets, batch.labels)
        row_count += len(batch)
        if metadata.id:
            id_chunks.append(batch.ids)
        yield batch
    if row_count != expected_row_count:
        raise InputError(f"Expected {expected_row_count} rows, got {row_count}; it must not change while it is read.")
    if metadata.id:
        require_unique_ids(metadata.id.name, pa.concat_arrays(id_chunks))
