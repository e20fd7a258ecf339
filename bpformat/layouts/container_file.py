"""Dataset files in the container format: the mapped, archive and classifier layouts.

Layout modules are imported on first use, so that `get_info` loads neither numba nor pandas.
"""

from collections import Counter
from typing import TYPE_CHECKING, TypedDict

from bpformat.container import Snapshot, unpack_record
from bpformat.container.section import find_sections, iter_leaves
from bpformat.errors import CorruptFileError, InputError, UnsupportedVersionError, attribute_corruption_to, parse_as
from bpformat.layouts.base import COMPONENTS, DatasetFile
from bpformat.layouts.description import validate_description
from bpformat.typing import ColumnName, Record, StrPath

if TYPE_CHECKING:
    from bpformat.core.row_source import RowSource

_CONTAINER_LAYOUTS = ("mapped", "archive", "classifier", "shards", "numbered shards")
_COMPONENT_BY_KEY = {name: name for name in COMPONENTS} | {"layers": "forest", "blend": "forest"}


class ClassifierInfo(TypedDict):
    """The summary of a saved `DeepForestClassifier`."""

    format: str
    features: int
    targets: list[ColumnName]
    layers: list[list[int]]
    """The trees and depth of each layer, including the top one."""
    bytes: int


def open_container_file(path: StrPath, threads: int | None) -> "ContainerFile":
    snapshot = Snapshot(path, threads=threads)
    try:
        layout = read_layout_name(snapshot)
        if layout in ("shards", "numbered shards"):
            raise InputError(f"{path} is the manifest of a shard directory; open the directory instead.", path=path)
        return (ClassifierFile if layout == "classifier" else ContainerFile)(snapshot, layout)
    except BaseException:
        snapshot.close()
        raise


def read_layout_name(snapshot: Snapshot) -> str:
    layout = snapshot.manifest.get("layout")
    if not isinstance(layout, str):
        raise CorruptFileError("the manifest has no layout name", path=snapshot.path)
    if layout not in _CONTAINER_LAYOUTS:
        raise UnsupportedVersionError(f"unknown layout {layout!r:.40}", path=snapshot.path)
    return layout


class ContainerFile(DatasetFile):
    """A file in the mapped or the archive layout."""

    def __init__(self, snapshot: Snapshot, layout: str) -> None:
        self._snapshot = snapshot
        self.path, self.layout = snapshot.path, layout
        self.size, self.commit_id, self.inodes = snapshot.size, snapshot.commit_id, [snapshot.inode]
        self.description = validate_description(snapshot.manifest.get("description"))

    def open_row_source(self) -> "RowSource":
        if self.layout == "archive":
            from bpformat.layouts.archive.file import read_archive

            return read_archive(self._snapshot, self._snapshot.threads)
        from bpformat.layouts.mapped.file import read_mapped

        return read_mapped(self._snapshot, self._snapshot.threads)

    def read_schema_record(self) -> Record:
        with parse_as("schema"):
            return unpack_record(self._snapshot.read(self._snapshot.manifest["schema"]))

    def measure_components(self) -> Counter[str]:
        sizes = Counter[str]()
        # The outermost matching key determines the component of a section.
        for _, key, value in iter_leaves(self._snapshot.manifest, leaf_keys=_COMPONENT_BY_KEY):
            if key in _COMPONENT_BY_KEY:
                sizes[_COMPONENT_BY_KEY[key]] += sum(section.length for section in find_sections(value))
        return sizes

    def verify_checksums(self) -> None:
        self._snapshot.verify()

    def require_unmodified(self) -> None:
        self._snapshot.require_unmodified()

    def close(self) -> None:
        self._snapshot.close()


class ClassifierFile(ContainerFile):
    """A saved `DeepForestClassifier`. It can be described and verified, but has no rows."""

    def open_row_source(self) -> "RowSource":
        raise InputError(
            f"{self.path} is a saved classifier and has no rows; use DeepForestClassifier.load.", path=self.path
        )

    # The return type differs, but `Dataset.info` cannot reach this method because `open_row_source` raises.
    def get_info(self) -> ClassifierInfo:  # type: ignore[override]
        info = super().get_info()
        return {
            "format": "deep forest classifier",
            "features": info["features"],
            "targets": info["targets"],
            "layers": [*info.get("layers", ()), [info["trees"], info["depth"]]],
            "bytes": self.size,
        }

    def verify_rows(self) -> None:
        from bpformat.layouts.classifier import read_classifier

        with attribute_corruption_to(self.path):
            read_classifier(self._snapshot)
