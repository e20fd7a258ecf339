"""One attempt to write a directory of shards, which replaces its previous shards atomically."""

import errno
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bpformat._utils import filesystem
from bpformat._utils.filesystem import make_os_error
from bpformat._utils.storage import Location
from bpformat.errors import InputError
from bpformat.shards.listing import list_user_files
from bpformat.shards.manifest import (
    UPDATE_TAG,
    ShardManifest,
    create_manifest,
    format_shard_name,
    is_present,
    parse_run_tag,
    read_manifest,
    update_manifest,
)
from bpformat.typing import Layout


def validate_output_directory(directory: Location, overwrite: bool) -> None:
    if isinstance(directory, Path) and not directory.parent.is_dir():
        raise make_os_error(errno.ENOENT, directory.parent)
    directory = directory.absolute()
    if not is_present(directory) and not directory.is_dir():
        return
    if not directory.is_dir():
        raise make_os_error(errno.ENOTDIR if overwrite else errno.EEXIST, directory)
    manifest = read_manifest(directory)
    user_paths = list_user_files(directory, manifest)
    if not overwrite and (user_paths or (manifest and manifest.shards)):
        raise make_os_error(errno.EEXIST, directory)
    if user_paths:
        raise InputError(
            f"{directory} contains {user_paths[0].name}, which would be opened together with the new shards and is "
            "never removed automatically; move it, or choose another directory.",
            path=directory,
        )


class WriteRun:
    """One attempt to write a directory of shards. Readers ignore its files until `commit`."""

    def __init__(self, directory: Location, overwrite: bool) -> None:
        self.directory, self.tag = directory, secrets.token_hex(8)
        if isinstance(directory, Path):
            directory.mkdir(exist_ok=True)
            filesystem.disk.sync_directory(directory.parent)
        create_manifest(directory, ShardManifest([]))
        # An update that writes a file from now on may still commit it, whereas an earlier one is stopped by this run.
        self._earlier_names = {path.name for path in directory.iterdir()}

        def add_tag(manifest: ShardManifest) -> ShardManifest:
            if manifest.shards and not overwrite:
                raise make_os_error(errno.EEXIST, directory)
            return manifest._replace(runs=list(dict.fromkeys([*manifest.runs, self.tag])))

        self._earlier_names.update(update_manifest(directory, add_tag).shards or ())

    def get_shard_path(self, index: int, layout: Layout) -> Location:
        return self.directory / format_shard_name(index, self.tag, layout)

    def commit(self, paths: Iterable[Location], commit_id: str) -> None:
        names = [path.name for path in paths]

        def list_shards(manifest: ShardManifest) -> ShardManifest:
            if names[0] in (manifest.shards or ()):  # An earlier attempt succeeded, but its response was lost.
                return manifest
            if manifest.runs[-1:] != [self.tag]:
                raise InputError(
                    f"Another compress started to write {self.directory} concurrently; run one at a time.",
                    path=self.directory,
                )
            return ShardManifest(manifest.runs, names, commit_id, generation=manifest.generation)

        update_manifest(self.directory, list_shards)

    def remove_obsolete_files(self) -> None:
        """Remove the uncommitted or replaced files of this run and of earlier runs, which can no longer commit."""
        manifest = read_manifest(self.directory) or ShardManifest([])
        ended_runs = set(manifest.runs[: manifest.runs.index(self.tag) + 1]) if self.tag in manifest.runs else set()
        current_names = set(manifest.shards or ())
        for path in self.directory.iterdir():
            tag = parse_run_tag(path.name)
            may_be_committed = path.name in current_names or (
                tag == UPDATE_TAG and path.name not in self._earlier_names
            )
            if tag in ended_runs and not may_be_committed:
                with suppress(OSError):  # Windows refuses while a reader maps the file. The next run retries.
                    path.unlink()


@contextmanager
def begin_write_run(directory: Location, overwrite: bool) -> Iterator[WriteRun]:
    run = WriteRun(directory, overwrite)
    try:
        yield run
    finally:
        with suppress(OSError):
            run.remove_obsolete_files()
