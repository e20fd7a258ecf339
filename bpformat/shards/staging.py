"""Reading the staged state of a shard, which one commit of the directory's manifest makes current."""

from bpformat._utils.storage import Location, to_location
from bpformat.container import Snapshot
from bpformat.errors import attribute_corruption_to, parse_as
from bpformat.layouts.base import DatasetFile
from bpformat.layouts.container_file import ContainerFile, read_layout_name
from bpformat.layouts.registry import open_dataset_file
from bpformat.shards.shard import Shard

_STAGED_SUFFIX = "+staged"


def open_shard_file(path: Location, staged_name: str | None, threads: int | None) -> DatasetFile:
    """Open a shard. `staged_name` is its entry in `ShardManifest.staged`, if it has one."""
    if staged_name is None:
        return open_dataset_file(path, threads)
    snapshot = Snapshot(path.with_name(staged_name), threads=threads)
    try:
        with attribute_corruption_to(snapshot.path), parse_as("staged state"):
            if "staged" in snapshot.manifest:
                entries = snapshot.manifest.pop("staged")
                snapshot.manifest |= {key: entries[key] for key in ("description", "segments")}
                snapshot.commit_id += _STAGED_SUFFIX
            return ContainerFile(snapshot, read_layout_name(snapshot))
    except BaseException:
        snapshot.close()
        raise


def reopen_shard_file(shard: Shard, threads: int | None) -> DatasetFile:
    """Open a shard's file in its staged state, if `shard` refers to that."""
    path = to_location(shard.path)
    return open_shard_file(path, path.name if shard.commit_id.endswith(_STAGED_SUFFIX) else None, threads)
