"""Several files as one `DatasetFile`. Reading its description imports neither numba nor pandas."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Self

from bpformat import container
from bpformat._utils.parallel import map_parallel
from bpformat._utils.storage import Location, RemotePath, to_location
from bpformat.errors import Error, InputError, attribute_corruption_to
from bpformat.layouts.base import DatasetFile
from bpformat.shards.copies import get_counts, get_stem, reject_converted_copies
from bpformat.shards.listing import list_shard_paths
from bpformat.shards.manifest import (
    MANIFEST_NAME,
    OPEN_THREADS,
    ShardManifest,
    has_manifest,
    read_manifest,
)
from bpformat.shards.shard import Shard, merge_descriptions
from bpformat.shards.staging import open_shard_file
from bpformat.typing import DatasetInfo, Record, StrPath

if TYPE_CHECKING:
    from distributed import Client

    from bpformat.core.metadata import DatasetMetadata
    from bpformat.shards.client import RemoteRowReader
    from bpformat.shards.compatibility import MapShards
    from bpformat.shards.row_source import ShardedRowSource


class ShardSet(DatasetFile):
    """Shards in order. With `is_remote`, workers read the rows, so only the first file is kept open here."""

    layout = "shards"

    def __init__(
        self,
        paths: Sequence[Location],
        threads: int | None,
        *,
        is_remote: bool = False,
        directory: Location | None = None,
        manifest: ShardManifest | None = None,
        names: Sequence[str] = (),
    ) -> None:
        """`names` overrides the names under which the first `paths` are looked up in `manifest`."""
        if not paths:
            raise InputError("The list of shards is empty; pass at least one file.")
        if duplicates := [path for path, count in Counter(path.resolve() for path in paths).items() if count > 1]:
            raise InputError(f"{duplicates[0]} is listed twice; pass each shard once.", path=duplicates[0])
        self.directory, self.threads = directory, threads
        self.path = directory or paths[0].parent / (
            paths[0].name + (f" and {len(paths) - 1} more" if paths[1:] else "")
        )
        self.files: list[DatasetFile] = []
        self._manifest = manifest or ShardManifest([])
        self._component_sizes = Counter[str]()

        def open_shard(path: Location) -> DatasetFile:
            return open_shard_file(path, self._manifest.staged.get(path.name), threads)

        try:
            for file in map_parallel(open_shard, paths, OPEN_THREADS if isinstance(paths[0], RemotePath) else 1):
                self.files.append(file)
                self._component_sizes += file.measure_components()
                if is_remote and len(self.files) > 1:
                    file.close()
            self.description = merge_descriptions(self.files)
            with attribute_corruption_to(self.files[0].path):  # Read now, because `open_remote_reader` closes the file.
                self._schema_record = self.files[0].read_schema_record()
            self.inodes = [inode for file in self.files for inode in file.inodes]
            self.size = sum(file.size for file in self.files)
            self._assign_ids([*names, *(path.name for path in paths[len(names) :])])
            self.is_validated = self.commit_id == self._manifest.commit
            if directory and not self.is_validated:
                reject_converted_copies(self.files, get_stem)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_manifest(
        cls, directory: Location, manifest: ShardManifest | None, threads: int | None, *, is_remote: bool = False
    ) -> Self:
        paths = list_shard_paths(directory, manifest)
        return cls(paths, threads, is_remote=is_remote, directory=directory, manifest=manifest)

    @classmethod
    def from_directory(cls, directory: Location, threads: int | None, *, is_remote: bool = False) -> Self:
        """Open one state of a directory. If its manifest changes meanwhile, the shards may be of two states."""
        while True:
            manifest = read_manifest(directory)
            try:
                shard_set = cls.from_manifest(directory, manifest, threads, is_remote=is_remote)
            except Error, FileNotFoundError:
                if read_manifest(directory) == manifest:
                    raise
            else:
                if read_manifest(directory) == manifest:
                    return shard_set
                shard_set.close()

    def _assign_ids(self, names: Sequence[str]) -> None:
        """Set `shards`, `commit_id` and the counts in `description`."""
        manifest, has_automatic_ids = self._manifest, not self.description["id"]
        id_offsets = dict(zip(manifest.shards or (), manifest.id_offsets or (), strict=False))
        digest = hashlib.sha256("".join(file.commit_id for file in self.files).encode())
        self.shards: list[Shard] = []
        next_id = 0
        for file, name in zip(self.files, names, strict=True):
            id_offset = id_offsets.get(name, max(next_id, manifest.next_id)) if has_automatic_ids else 0
            id_stop = id_offset + file.description["next_id"] if has_automatic_ids else 0
            if id_offset != next_id:
                digest.update(f"{len(self.shards)} {id_offset} ".encode())
            path = file.path.absolute()
            shard_path = path if isinstance(path, RemotePath) else str(path)
            self.shards.append(Shard(shard_path, file.commit_id, file.description["rows"], id_offset, id_stop))
            next_id = max(next_id, id_stop)
        self.commit_id = digest.hexdigest()[:32]
        self.description["rows"] = sum(shard.row_count for shard in self.shards)
        self.description["next_id"] = max(next_id, manifest.next_id)

    def open_row_source(self) -> "ShardedRowSource":
        from bpformat.shards.compatibility import find_label_aliases, map_local_shards
        from bpformat.shards.row_source import ShardedRowSource, merge_metadata

        sources = [file.open_row_source() for file in self.files]
        metadata, map_shards = merge_metadata(sources[0].metadata, self.description), partial(map_local_shards, sources)
        self._validate(metadata, map_shards)
        find_aliases = cache(partial(find_label_aliases, metadata, len(sources), map_shards))
        return ShardedRowSource(metadata, self.shards, sources, self.threads, find_aliases)

    def open_remote_reader(self, client: "Client") -> "RemoteRowReader":
        from bpformat.shards.client import RemoteRowReader
        from bpformat.shards.compatibility import find_label_aliases
        from bpformat.shards.row_source import merge_metadata

        metadata = merge_metadata(self.files[0].open_row_source().metadata, self.description)
        self.files[0].close()
        reader = RemoteRowReader(metadata, self.shards, client, self.threads)
        self._validate(metadata, reader.map_row_sources)
        reader.label_aliases = find_label_aliases(metadata, len(self.shards), reader.map_row_sources)
        return reader

    def _validate(self, metadata: "DatasetMetadata", map_shards: "MapShards") -> None:
        from bpformat.shards.compatibility import require_compatible

        if not self.is_validated:
            require_compatible(metadata, self.shards, map_shards, self._manifest.erased)
            if self.directory:
                reject_converted_copies(self.files, get_counts)

    def require_unmodified(self) -> None:
        for file in self.files:
            file.require_unmodified()

    def would_include(self, path: StrPath) -> bool:
        """Return whether a dataset file written at `path` would be one of these shards."""
        is_shard = to_location(path).resolve() in {to_location(shard.path).resolve() for shard in self.shards}
        return is_shard or bool(self.directory and to_location(path).parent.resolve() == self.directory.resolve())

    def get_info(self) -> DatasetInfo:
        return super().get_info() | {"shards": len(self.shards)}

    def read_schema_record(self) -> Record:
        return self._schema_record

    def measure_components(self) -> Counter[str]:
        return self._component_sizes

    def verify_checksums(self) -> None:
        self.is_validated = False
        if self.directory and has_manifest(self.directory):
            with container.Snapshot(self.directory / MANIFEST_NAME) as snapshot:
                snapshot.verify()
        for file in self.files:
            file.verify_checksums()

    def close(self) -> None:
        for file in self.files:
            file.close()
