"""Updates to a directory of shards under the lock of its manifest. `spec/shards.md` explains why each is atomic."""

import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bpformat import container
from bpformat._utils import filesystem
from bpformat._utils.atomic_write import TemporaryFile, stage_file
from bpformat.core.erasure import CategoryIndices, erase_categories
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.type_promotion import require_exact_as_floats
from bpformat.errors import Error, InputError, emit_notice
from bpformat.layouts.mapped.update import MappedUpdate, begin_update
from bpformat.layouts.registry import check_readable, open_dataset_file, write_dataset_file
from bpformat.shards.manifest import (
    MANIFEST_NAME,
    UPDATE_TAG,
    ShardManifest,
    create_manifest,
    format_shard_name,
    parse_manifest,
)
from bpformat.shards.row_source import ShardedRowSource
from bpformat.shards.shard import Shard
from bpformat.shards.shard_set import ShardSet
from bpformat.shards.staging import open_shard_file
from bpformat.typing import LAYOUTS, Layout, StrPath

_COPY_NAME = f"part-{{}}-{UPDATE_TAG}.staged"  # Readers ignore a run file that the manifest does not name.


@contextmanager
def begin_directory_update(directory: Path, threads: int | None) -> Iterator["DirectoryUpdate"]:
    """Acquire the directory's writer lock, finish any interrupted update, and record the shards' id offsets."""
    if not os.path.lexists(directory / MANIFEST_NAME):
        with ShardSet.from_directory(directory, threads) as shard_set:
            shard_set.open_row_source()  # A directory that is no dataset must not get a manifest.
        create_manifest(directory, ShardManifest([], []))
    with container.begin_transaction(directory / MANIFEST_NAME) as transaction:
        update = DirectoryUpdate(directory, transaction, threads)
        try:
            update.prepare()
            yield update
            update.finish()
        finally:
            update.close_shards()


class DirectoryUpdate:
    """A locked directory. `shard_set` shows its state before the update."""

    def __init__(self, directory: Path, transaction: container.Transaction, threads: int | None) -> None:
        self.directory, self._transaction, self._threads = directory, transaction, threads
        self._manifest = parse_manifest(transaction.snapshot)
        self.shard_set = ShardSet.from_manifest(directory, self._manifest, threads)
        self._is_validated = self.shard_set.is_validated
        self._staged: dict[str, str] = {}

    def prepare(self) -> None:
        if self._manifest.staged:
            self._apply_staged_states()
            self._reopen()
        self._remove_copies()
        if self._manifest.erased:
            self.close_shards()
            for shard in self.shard_set.shards:
                self._rewrite_shard(shard, None)
            self._reopen()
        self._commit(self._list_shards())

    def finish(self) -> None:
        """Record the new state in a new manifest file, so that the manifest does not grow with each update."""
        self.close_shards()
        try:
            if self._manifest.staged:
                self._apply_staged_states()
                self._remove_copies()
            self._reopen()
            with self._transaction.rewrite() as writer:
                writer.commit(self._list_shards().to_record())
        except (OSError, Error) as error:  # The update is already durable, so it must not be reported as failed.
            emit_notice(f"{self.directory} was updated, but the next update must finish its cleanup ({error}).")

    @cached_property
    def dataset(self) -> ShardedRowSource:
        row_source = self.shard_set.open_row_source()
        self._is_validated = True
        return row_source

    def close_shards(self) -> None:
        """Unmap the shards, because Windows cannot replace a file that is mapped."""
        vars(self).pop("dataset", None)
        self.shard_set.close()

    def find_shard(self, path: StrPath) -> Shard:
        return next(shard for shard in self.shard_set.shards if Path(shard.path).samefile(path))

    @contextmanager
    def begin_append(self, path: StrPath | None) -> Iterator[tuple[MappedUpdate, int]]:
        """Yield the update and id offset of the shard at `path`, or else of a last shard that is mapped.

        If the block stages changes to other shards, it must stage this update too. They are committed together.
        """
        if path or self.shard_set.files[-1].layout == "mapped":
            shard = self.find_shard(path) if path else self.shard_set.shards[-1]
            with begin_update(shard.path, self._threads, check_readable) as update:
                yield update, shard.id_offset
            self._commit_staged(self._manifest, Path(shard.path).name)
            return
        manifest, metadata = self._manifest, self.dataset.metadata
        names, id_offsets = manifest.shards or [], manifest.id_offsets or []
        candidates = (format_shard_name(index, UPDATE_TAG, "mapped") for index in itertools.count(len(names)))
        new_path = self.directory / next(name for name in candidates if name not in names)
        empty_metadata = replace(metadata, next_id=0, source_bytes=0)
        # Readers ignore the file until the manifest lists it.
        write_dataset_file(new_path, "mapped", empty_metadata, [], overwrite=True, threads=self._threads)
        with ExitStack() as cleanup:
            cleanup.callback(filesystem.disk.remove, new_path)
            with begin_update(new_path, self._threads, check_readable) as update:
                yield update, metadata.next_id
            if not update.has_committed:
                return
            cleanup.pop_all()
        manifest = manifest._replace(shards=[*names, new_path.name], id_offsets=[*id_offsets, metadata.next_id])
        self._commit_staged(manifest, new_path.name)

    def update_shards(self, changes: Mapping[Shard, Callable[[MappedUpdate], None]]) -> None:
        """Apply one change to each shard, atomically. A change must commit the update that it receives."""
        self.close_shards()
        for shard, change in changes.items():
            if len(changes) == 1 and _read_layout(shard.path) == "mapped":
                with begin_update(shard.path, self._threads, check_readable) as update:
                    change(update)
                    update.compact_if_needed()
            else:
                self.stage_change(shard, change)
        self._commit(self._manifest._replace(staged=self._staged))

    def stage_change(self, shard: Shard, change: Callable[[MappedUpdate], None]) -> None:
        """Give the shard, or a mapped copy if it is immutable, a staged state that readers do not yet use."""
        path = shard_path = Path(shard.path)
        if _read_layout(shard_path) != "mapped":
            path = self.directory / _COPY_NAME.format(len(self._staged))
            with stage_file(path, overwrite=True) as temporary_file:
                temporary_file.path.chmod(stat.S_IMODE(shard_path.stat().st_mode) | stat.S_IWUSR)
                self._write_copy(shard, temporary_file, "mapped", None)
        with begin_update(path, self._threads, check_readable) as update:
            update.is_staged = True
            change(update)
        self._staged[shard_path.name] = path.name

    def compact_shards(self, metadata_by_shard: Mapping[Shard, DatasetMetadata], erased: CategoryIndices) -> None:
        """Rewrite shards with new metadata. While the manifest lists `erased`, schemas may differ in those."""
        if erased:
            self._commit(self._manifest._replace(erased=erased))
        self.close_shards()
        for shard, metadata in metadata_by_shard.items():
            self._rewrite_shard(shard, metadata)

    @contextmanager
    def stage_shard(self, path: Path, overwrite: bool, sources: Iterable[Path]) -> Iterator[TemporaryFile]:
        """Yield a temporary file for rows from `sources`, and rename it to `path` if it is valid as a shard."""
        other_shards = {Path(shard.path).resolve() for shard in self.shard_set.shards} - {path.resolve()}
        if any(source.resolve() in other_shards for source in sources):
            raise InputError(
                f"{path} would be a shard beside its source, so its rows would count twice; "
                "convert the shard in place, or choose another directory.",
                path=path,
            )
        with stage_file(path, overwrite=overwrite, hold_lock=overwrite) as temporary_file:
            yield temporary_file
            paths, manifest = [file.path for file in self.shard_set.files], self._manifest
            names, real_paths = manifest.shards or [], [shard_path.resolve() for shard_path in paths]
            if path.resolve() in real_paths:
                paths[real_paths.index(path.resolve())] = temporary_file.path
            else:
                paths.append(temporary_file.path)
            try:
                with ShardSet(paths, self._threads, directory=self.directory, manifest=manifest, names=names) as staged:
                    require_exact_promotion(staged.open_row_source())
            except InputError as error:
                reason = str(error).replace(temporary_file.path.name, path.name)
                raise InputError(f"{path} was not written, because it would be a shard: {reason}", path=path) from None
            self.close_shards()

    def _reopen(self) -> None:
        self.close_shards()
        self.shard_set = ShardSet.from_manifest(self.directory, self._manifest, self._threads)

    def _list_shards(self) -> ShardManifest:
        """Return a manifest that lists every shard, including the added files, and has no pending changes."""
        shard_set = self.shard_set
        return ShardManifest(
            list(dict.fromkeys([UPDATE_TAG, *self._manifest.runs])),
            [file.path.name for file in shard_set.files],
            shard_set.commit_id if self._is_validated else None,
            [shard.id_offset for shard in shard_set.shards],
            shard_set.description["next_id"],
            generation=self._manifest.generation,
        )

    def _commit(self, manifest: ShardManifest) -> None:
        if manifest != self._manifest:
            self._transaction.commit(manifest.to_record())
            self._manifest = manifest

    def _commit_staged(self, manifest: ShardManifest, appended_name: str) -> None:
        self._commit(manifest._replace(staged=self._staged and self._staged | {appended_name: appended_name}))

    def _apply_staged_states(self) -> None:
        self.close_shards()
        for name, staged_name in self._manifest.staged.items():
            if not (path := self.directory / name).exists():  # The user removed the shard.
                continue
            if staged_name == name:
                with begin_update(path, self._threads, check_readable) as update:
                    update.apply_staged_state()
                    update.compact_if_needed()
                continue
            with open_shard_file(path, staged_name, self._threads) as file:
                source, layout = file.open_row_source(), _read_layout(path)
                write_dataset_file(
                    path, layout, source.metadata, source.iter_batches(), overwrite=True, threads=self._threads
                )
        self._commit(self._manifest._replace(staged={}))

    def _remove_copies(self) -> None:
        for path in self.directory.glob(_COPY_NAME.format("*")):
            with suppress(OSError):  # Windows refuses while a reader maps the file. The next update retries.
                filesystem.disk.remove(path)

    def _rewrite_shard(self, shard: Shard, metadata: DatasetMetadata | None) -> None:
        """Compact the shard, with `metadata` or else its own, and without the erased categories."""
        if (layout := _read_layout(shard.path)) != "mapped":
            with stage_file(shard.path, overwrite=True, hold_lock=True) as temporary_file:
                self._write_copy(shard, temporary_file, layout, metadata)
            return
        with begin_update(shard.path, self._threads, check_readable) as update:
            update.rewrite(_erase_from(metadata or update.metadata, self._manifest.erased))

    def _write_copy(self, shard: Shard, path: StrPath, layout: Layout, metadata: DatasetMetadata | None) -> None:
        with open_dataset_file(shard.path, self._threads) as file:
            source = file.open_row_source()
            metadata = _erase_from(metadata or source.metadata, self._manifest.erased)
            rows = ShardedRowSource(metadata, [shard._replace(id_offset=0)], [source], self._threads, dict)
            write_dataset_file(path, layout, metadata, rows.iter_batches(), overwrite=True, threads=self._threads)


def require_exact_promotion(dataset: ShardedRowSource, metadata: DatasetMetadata | None = None) -> None:
    """Raise `InputError` if a shard has integers that the types in `metadata` (or the dataset's) would change."""
    for source in dataset.sources:
        for position, field in enumerate((metadata or dataset.metadata).fields):
            require_exact_as_floats(source.metadata.fields[position], field, source.iter_column_chunks(position))


def _read_layout(path: StrPath) -> Layout:
    with open_dataset_file(path) as file:
        return next(layout for layout in LAYOUTS if layout == file.layout)


def _erase_from(metadata: DatasetMetadata, categories: CategoryIndices) -> DatasetMetadata:
    return replace(metadata, model=erase_categories(metadata.model, categories))
