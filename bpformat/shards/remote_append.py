"""Appending to a directory in an object store, which has no locks: each append adds one immutable shard."""

import errno
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bpformat._utils.atomic_write import open_temporary_file
from bpformat._utils.filesystem import make_os_error
from bpformat._utils.storage import RemotePath
from bpformat.errors import InputError
from bpformat.layouts.mapped.update import MappedUpdate, begin_update
from bpformat.layouts.registry import check_readable, write_dataset_file
from bpformat.shards.listing import list_shard_paths
from bpformat.shards.manifest import (
    UPDATE_TAG,
    ShardManifest,
    create_manifest,
    format_shard_name,
    has_manifest,
    update_manifest,
)
from bpformat.shards.shard_set import ShardSet
from bpformat.shards.update import require_exact_promotion


class RemoteAppend:
    """One append. `dataset` is the state that it started from, and `id_offset` is final once it has committed."""

    def __init__(self, directory: RemotePath, threads: int | None) -> None:
        if directory.is_read_only:
            raise make_os_error(errno.EROFS, directory)
        self.directory, self._threads, self.id_offset = directory, threads, 0
        self.dataset = ShardSet.from_directory(directory, threads).open_row_source()
        if not directory.has_conditional_writes():
            raise InputError(
                f"The store of {directory} has no conditional writes, so concurrent appends could lose rows; "
                "append to a local copy, and upload it to a new directory.",
                path=directory,
            )
        if not has_manifest(directory):
            create_manifest(directory, ShardManifest([UPDATE_TAG], []))
        # With the tag in `runs`, readers ignore the new shard until the manifest lists it.
        self._runs = update_manifest(directory, _add_update_tag).runs

    @contextmanager
    def begin_shard(self) -> Iterator[MappedUpdate]:
        """Yield the update of an empty local file whose automatic ids start at 0, then add it to the directory."""
        path = self.directory / format_shard_name(len(self.dataset.shards), UPDATE_TAG, "mapped")
        path = path.with_stem(f"{path.stem}.{secrets.token_hex(8)}")
        empty_metadata = replace(self.dataset.metadata, next_id=0, source_bytes=0)
        with open_temporary_file(path, overwrite=False) as temporary_file:
            write_dataset_file(temporary_file, "mapped", empty_metadata, [], overwrite=False, threads=self._threads)
            with begin_update(temporary_file.path, self._threads, check_readable) as update:
                yield update
                if not update.has_committed:
                    return
                update.compact_if_needed()
            temporary_file.commit()
        try:
            manifest = update_manifest(self.directory, lambda manifest: self._add_shard(manifest, path))
        except InputError:  # After any other error, the manifest may list the shard.
            with suppress(OSError):
                path.unlink()
            raise
        self.id_offset = dict(zip(manifest.shards or (), manifest.id_offsets or (), strict=True))[path.name]

    def _add_shard(self, manifest: ShardManifest, path: RemotePath) -> ShardManifest:
        if path.name in (manifest.shards or ()):  # An earlier attempt succeeded, but its response was lost.
            return manifest
        if manifest.runs != self._runs:
            raise InputError(
                f"Another compress started to write {self.directory}, so nothing was appended; append again.",
                path=self.directory,
            )
        paths = [*list_shard_paths(self.directory, manifest), path]
        with ShardSet(paths, self._threads, directory=self.directory, manifest=manifest) as shard_set:
            if shard_set.shards[:-1] != list(self.dataset.shards):  # The new rows were checked against another state.
                require_exact_promotion(shard_set.open_row_source())
            return manifest._replace(
                shards=[shard_path.name for shard_path in paths],
                commit=shard_set.commit_id,
                id_offsets=[shard.id_offset for shard in shard_set.shards],
                next_id=shard_set.description["next_id"],
            )


def _add_update_tag(manifest: ShardManifest) -> ShardManifest:
    return manifest._replace(runs=list(dict.fromkeys([UPDATE_TAG, *manifest.runs])))
