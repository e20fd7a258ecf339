"""The shards of a directory: those that its manifest lists, and the files that the user added."""

from bpformat import container
from bpformat._utils.filesystem import open_for_reading
from bpformat._utils.parallel import run_parallel
from bpformat._utils.sorting import sort_naturally
from bpformat._utils.storage import Location, RemotePath
from bpformat.errors import CorruptFileError, InputError
from bpformat.shards.manifest import MANIFEST_NAME, OPEN_THREADS, SHARD_NAME, ShardManifest, parse_run_tag


def list_shard_paths(directory: Location, manifest: ShardManifest | None) -> list[Location]:
    """List the manifest's shards, followed by the files that the user added."""
    if manifest and manifest.shards is None:
        raise CorruptFileError(
            "wait for its writer, or compress it again", path=directory, summary="is only partly written"
        )
    names = (manifest and manifest.shards) or []
    manifest_paths = [directory / name for name in names]
    if isinstance(directory, RemotePath):  # Each path retains its answer.
        run_parallel(lambda path: path.is_file(), manifest_paths, OPEN_THREADS)
    # The user may remove a file that the user added.
    manifest_paths = [path for path in manifest_paths if SHARD_NAME.fullmatch(path.name) or path.exists()]
    if missing := [path.name for path in manifest_paths if not path.exists()]:
        reason = f"it lacks {len(missing)} of its {len(manifest_paths)} shards, such as {missing[0]}"
        raise CorruptFileError(reason, path=directory, summary="is incomplete")
    manifest_names = set(names)
    user_paths = [path for path in list_user_files(directory, manifest) if path.name not in manifest_names]
    if orphans := [path.name for path in user_paths if SHARD_NAME.fullmatch(path.name)]:
        raise CorruptFileError(
            f"it contains {orphans[0]} but no {MANIFEST_NAME} that lists it; "
            "copy the complete directory, or rename the shard to use it separately",
            path=directory,
            summary="may be only partly copied",
        )
    if not manifest_paths and not user_paths:
        raise InputError(
            f"{directory} contains no shards; pass a file, or a directory of .bitpaths files.", path=directory
        )
    return manifest_paths + user_paths


def list_user_files(directory: Location, manifest: ShardManifest | None) -> list[Location]:
    runs = set(manifest.runs if manifest else ())
    paths = (
        path for path in directory.iterdir() if path.name != MANIFEST_NAME and parse_run_tag(path.name) not in runs
    )
    return sort_naturally(filter(_is_dataset_file, paths))


def _is_dataset_file(path: Location) -> bool:
    if path.name.startswith(".") or path.is_dir():
        return False
    if path.suffix in (".bitpaths", ".h5"):  # A corrupt shard must cause an error rather than be skipped.
        return True
    if not path.is_file():
        return False
    with open_for_reading(path) as file:
        return (file.read(len(container.MAGIC)) or b"").startswith((container.MAGIC, b"\x89HDF"))
