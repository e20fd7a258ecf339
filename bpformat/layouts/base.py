"""The interface of an open dataset file."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NotRequired, Self, TypedDict

from bpformat._utils.storage import Location
from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import attribute_corruption_to, check_integrity
from bpformat.layouts.column_info import describe_columns
from bpformat.typing import DatasetInfo, Record

if TYPE_CHECKING:
    from bpformat.core.row_source import RowSource

HDF5_LAYOUTS = ("hdf5", "ercp")
COMPONENTS = ("codes", "index", "labels", "ids", "kept", "deleted", "forest", "schema")


class _LayersInfo(TypedDict):
    layers: NotRequired[list[list[int]]]


class DatasetFile(ABC):
    """An open file. Its description is read on opening, and its rows only through `open_row_source`."""

    path: Location
    layout: str
    description: Record
    size: int
    commit_id: str
    """A digest that identifies this version of the file."""
    inodes: Sequence[tuple[int, int]] = ()
    """The device and inode numbers of the mapped files."""

    def require_unmodified(self) -> None:  # noqa: B027
        """Raise `CorruptFileError` if a mapped file was overwritten or truncated in place. The check is cheap."""

    @abstractmethod
    def open_row_source(self) -> "RowSource": ...

    @abstractmethod
    def read_schema_record(self) -> Record: ...

    @abstractmethod
    def measure_components(self) -> Counter[str]:
        """Return the size in bytes of each of `COMPONENTS`."""

    @abstractmethod
    def verify_checksums(self) -> None: ...

    def verify_rows(self) -> None:
        """Check the invariants that checksums do not cover."""
        from bpformat.layouts.class_counts import verify_class_counts  # Loads pyarrow, which `info` does not need.

        row_source = self.open_row_source()
        row_source.verify()
        with attribute_corruption_to(self.path):
            verify_class_counts(row_source)

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def get_info(self) -> DatasetInfo:
        """Return a JSON-serializable summary without reading any rows."""
        description, sizes = self.description, self.measure_components()
        code_bits, source_bytes = description["trees"] * description["depth"], description["source_bytes"]
        with attribute_corruption_to(self.path):
            columns = describe_columns(description, self.read_schema_record())
        layers_info: _LayersInfo = {}
        if "layers" in description:
            _check_layer_shapes(description["layers"])
            layers_info["layers"] = description["layers"]
        return {
            "path": str(self.path),
            "layout": self.layout,
            "rows": description["rows"],
            "features": description["features"],
            "task": description["task"],
            "targets": [field[0] for field in description["targets"]],
            "id": description["id"] and description["id"][0],
            "kept": [field[0] for field in description["kept"]],
            "columns": columns,
            "forest": description["kind"],
            "trees": description["trees"],
            "depth": description["depth"],
            "k": description["k"],
            "metric": description["metric"],
            "weights": description["weights"],
            "predictor": description["predictor"],
            "class_weight": description["class_weight"],
            **layers_info,
            "code_bits": code_bits,
            "bytes": self.size,
            "parts": {name: sizes[name] for name in COMPONENTS if sizes[name]} | {"other": self.size - sizes.total()},
            "source_bytes": source_bytes,
            "paper_ratio": 32 * description["features"] / code_bits,
            "file_ratio": None if source_bytes is None else source_bytes / self.size,
            "tuning": description["tuning"],
            "metadata": description["metadata"],
        }


def _check_layer_shapes(shapes: object) -> None:
    def is_shape(shape: object) -> bool:
        return isinstance(shape, list) and len(shape) == 2 and all(is_integer_in_range(size, 1) for size in shape)

    check_integrity(
        isinstance(shapes, list) and all(map(is_shape, shapes)),
        "description key 'layers' must be a list of [trees, depth] pairs",
    )
