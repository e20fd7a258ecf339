"""An open dataset file in the HDF5 or the ERCP layout. Opening one reads no rows."""

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

from bpformat._utils.filesystem import RawFile
from bpformat._utils.mapped_file import map_file
from bpformat._utils.storage import Location
from bpformat.errors import UnsupportedVersionError, attribute_corruption_to, parse_as
from bpformat.layouts.base import COMPONENTS, HDF5_LAYOUTS, DatasetFile
from bpformat.layouts.description import validate_description
from bpformat.layouts.hdf5.store import Hdf5Reader
from bpformat.typing import Record

if TYPE_CHECKING:
    from bpformat.core.row_source import RowSource

_SCAN_BYTES = 1 << 22  # Rows are read sequentially, so they are downloaded in large ranges.
_COMPONENT_BY_GROUP = {name: name for name in COMPONENTS} | {
    "missing": "kept",
    "layers": "forest",
    "blend": "forest",
    "ercp": "codes",
}


class Hdf5File(DatasetFile):
    def __init__(self, path: Location, file: RawFile, threads: int | None) -> None:
        with ExitStack() as stack:
            self._mapped_file = map_file(file)
            stack.callback(self._mapped_file.close)
            self._reader, self._threads = Hdf5Reader(self._mapped_file), threads
            stack.callback(self._reader.close)
            self.path, self.size, self.commit_id = path, self._reader.size, self._reader.manifest_checksum
            self.inodes = [self._mapped_file.inode]
            with parse_as("manifest"):
                self.layout = self._reader.manifest["layout"]
            if self.layout not in HDF5_LAYOUTS:
                raise UnsupportedVersionError(f"unknown layout {self.layout!r:.40}", path=path)
            self.description = validate_description(self._reader.manifest.get("description"))
            self._resources = stack.pop_all()

    def open_row_source(self) -> "RowSource":
        from bpformat.layouts.hdf5.row_source import Hdf5RowSource  # Loads pyarrow, which `info` does not need.

        with attribute_corruption_to(self.path):
            row_source = Hdf5RowSource(self._reader, self.description, self._threads)
        self._mapped_file.declare_ranges(range(0, self.size, _SCAN_BYTES))
        return row_source

    def read_schema_record(self) -> Record:
        with parse_as("schema"):
            return cast(Record, self._reader.read_json("schema"))

    def measure_components(self) -> Counter[str]:
        sizes, _ = Counter[str](), self._mapped_file.view(0, 0)  # Raises if the file is closed.
        with attribute_corruption_to(self.path):
            for name in self._reader.array_records:
                if component := _COMPONENT_BY_GROUP.get(name.partition("/")[0]):
                    sizes[component] += self._reader.measure_array(name)
        return sizes

    def verify_checksums(self) -> None:
        self._mapped_file.discard_cache()
        with attribute_corruption_to(self.path):
            self._reader.verify_checksums()

    def require_unmodified(self) -> None:
        self._mapped_file.require_unmodified(self._reader.is_intact)

    def close(self) -> None:
        self._resources.close()
