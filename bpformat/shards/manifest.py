"""The manifest of a directory of shards, and the names of its files, as in `spec/shards.md`."""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bpformat import container
from bpformat._utils.atomic_write import open_temporary_file
from bpformat._utils.filesystem import make_os_error
from bpformat._utils.storage import Location, ObjectReplacedError, RemotePath, to_location
from bpformat._utils.validation import is_integer_in_range
from bpformat.container.superblock import GROWABLE
from bpformat.container.writer import open_writer
from bpformat.errors import CorruptFileError, attribute_corruption_to, check_integrity, parse_as
from bpformat.layouts.container_file import read_layout_name
from bpformat.typing import Layout, Record, StrPath

MANIFEST_NAME = "shards.list"
UPDATE_TAG = "0" * 16
"""The run tag of the shards that `append` creates."""
OPEN_THREADS = 16
"""The number of shards that are requested at once from a store, where latency is the cost."""

_NUMBERED_LAYOUT = "numbered shards"
_MAX_ID = 1 << 62
_MAX_COMMIT_ATTEMPTS = 100
_COMMIT_DELAY_SECONDS = 0.02
SHARD_NAME = re.compile(r"part-[0-9]+-(?P<run>[0-9a-f]{16})\.[a-z0-9.]+")
_TEMPORARY_NAME = re.compile(rf"\.{SHARD_NAME.pattern}\.tmp")
_SUFFIXES = {"hdf5": ".h5", "ercp": ".ercp.h5"}


class ShardManifest(NamedTuple):
    """The content of `shards.list`. The field names, except `generation`, are its on-disk keys."""

    runs: list[str]
    """The tag of each run that started to write the directory, oldest first."""
    shards: list[str] | None = None
    """The file names of the last completed run or update, or None if no run has completed."""
    commit: str | None = None
    """The combined `commit_id` of those files when their compatibility was checked."""
    id_offsets: list[int] | None = None
    """The id offset of each of `shards`, or None if the directory has not been updated."""
    next_id: int = 0
    """A lower bound of the next automatic id, so that the ids of a removed shard are not reused."""
    erased: Sequence[Sequence[int]] = ()
    """The (feature, category) indices of an erasure in progress."""
    staged: Mapping[str, str] = {}
    """By shard name, the name of the file that holds its current state while an update is in progress."""
    generation: int = 0

    def to_record(self) -> Record:
        record = {"layout": "shards", "runs": self.runs, "shards": self.shards, "commit": self.commit}
        if self.id_offsets is None:
            return record
        return record | {
            "layout": _NUMBERED_LAYOUT,
            "id_offsets": self.id_offsets,
            "next_id": self.next_id,
            "erased": list(self.erased),
            **({"staged": dict(self.staged)} if self.staged else {}),
        }


def create_manifest(directory: Location, manifest: ShardManifest) -> None:
    """Create the manifest file unless it exists."""
    with suppress(FileExistsError), container.create_container(directory / MANIFEST_NAME, growable=True) as writer:
        writer.commit(manifest.to_record())


def find_shard_directory(path: StrPath) -> Location | None:
    """Return the directory with a manifest in which a dataset file at `path` is a shard, if any."""
    path = to_location(path)
    for candidate in dict.fromkeys([path, path if isinstance(path, RemotePath) else Path(os.path.realpath(path))]):
        if not candidate.name.startswith(".") and (manifest := _read_manifest_if_permitted(candidate.parent)):
            is_ignored = parse_run_tag(candidate.name) in manifest.runs or candidate.name == MANIFEST_NAME
            if manifest.shards is not None and (candidate.name in manifest.shards or not is_ignored):
                return candidate.parent
    return None


def format_shard_name(index: int, tag: str, layout: Layout) -> str:
    return f"part-{index:05}-{tag}{_SUFFIXES.get(layout, '.bitpaths')}"


def has_manifest(directory: Location) -> bool:
    return is_present(directory / MANIFEST_NAME)


def read_manifest(directory: Location) -> ShardManifest | None:
    while is_present(path := directory / MANIFEST_NAME):
        with suppress(ObjectReplacedError), container.Snapshot(path) as snapshot:
            return parse_manifest(snapshot)
    return None


def update_manifest(directory: Location, change: Callable[[ShardManifest], ShardManifest]) -> ShardManifest:
    """Commit `change(manifest)` without losing a concurrent commit, and return it.

    A local file is locked. An object is replaced only if its version is unchanged, so `change` may be called again,
    even with a manifest that follows from its own result.
    """
    if isinstance(directory, Path):
        with container.begin_transaction(directory / MANIFEST_NAME) as transaction:
            manifest = change(parse_manifest(transaction.snapshot))
            transaction.commit(manifest.to_record())
        return manifest
    for attempt in range(_MAX_COMMIT_ATTEMPTS):
        try:
            with container.Snapshot(path := directory / MANIFEST_NAME) as snapshot:
                previous = parse_manifest(snapshot)
        except ObjectReplacedError:
            continue
        if (manifest := change(previous)) == previous or _replace_manifest(path, manifest):
            return manifest
        time.sleep(random.SystemRandom().uniform(0, _COMMIT_DELAY_SECONDS * 2 ** min(attempt, 6)))
    raise make_os_error(errno.EBUSY, directory)


def _replace_manifest(path: RemotePath, manifest: ShardManifest) -> bool:
    """Upload the next generation, and return False if the object has changed since `path` read it."""
    with open_temporary_file(path, overwrite=True) as temporary_file:
        with open_writer(temporary_file.path, GROWABLE, manifest.generation, lambda: None, 1) as writer:
            writer.commit(manifest.to_record())
        try:
            path.upload(temporary_file.path, path.read_head().version)
        except FileExistsError:
            return False
    return True


def is_present(path: Location) -> bool:
    return path.is_file() if isinstance(path, RemotePath) else os.path.lexists(path)


def _read_manifest_if_permitted(directory: Location) -> ShardManifest | None:
    try:
        return read_manifest(directory)
    except PermissionError:
        if isinstance(directory, Path):
            raise
        return None  # S3 reports a missing object as denied, unless the user may list the bucket.


def parse_manifest(snapshot: container.Snapshot) -> ShardManifest:
    record, layout = snapshot.manifest, read_layout_name(snapshot)
    runs, shards = record.get("runs"), record.get("shards")
    is_numbered = layout == _NUMBERED_LAYOUT
    if not (
        (layout == "shards" or is_numbered)
        and isinstance(runs, list)
        and all(isinstance(run, str) for run in runs)
        and ((shards is None and not is_numbered) or _are_shard_names(shards, allows_user_files=is_numbered))
    ):
        raise CorruptFileError("it is not a list of shards", path=snapshot.path)
    manifest = ShardManifest(runs, shards, record.get("commit"), generation=snapshot.generation)
    if not is_numbered:
        return manifest
    with attribute_corruption_to(snapshot.path), parse_as("shard list"):
        id_offsets, next_id = list(record["id_offsets"]), record["next_id"]
        erased = [[feature_index, category_index] for feature_index, category_index in record["erased"]]
        integers = [next_id, *id_offsets, *(index for pair in erased for index in pair)]
        check_integrity(
            len(id_offsets) == len(record["shards"]) and all(is_integer_in_range(n, 0, _MAX_ID) for n in integers),
            "'id_offsets', 'next_id' or 'erased' is malformed",
        )
        staged = record.get("staged", {})
        is_valid = isinstance(staged, dict) and _are_shard_names([*staged, *staged.values()], allows_user_files=True)
        check_integrity(is_valid, "'staged' must be a map of file names")
    return manifest._replace(id_offsets=id_offsets, next_id=next_id, erased=erased or (), staged=staged)


def _are_shard_names(names: object, allows_user_files: bool) -> bool:
    def is_valid(name: str) -> bool:
        if allows_user_files:
            return name[:1] not in ("", ".") and Path(name).name == name and "\0" not in name
        return bool(SHARD_NAME.fullmatch(name))

    return isinstance(names, list) and all(isinstance(name, str) and is_valid(name) for name in names)


def parse_run_tag(name: str) -> str | None:
    match = SHARD_NAME.fullmatch(name) or _TEMPORARY_NAME.fullmatch(name)
    return match["run"] if match else None
