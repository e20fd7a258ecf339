"""Entry points that open or write a dataset file in any layout.

Layout modules are imported on first use, so that `info` loads neither numba nor pandas.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, assert_never

from bpformat._utils.atomic_write import reject_if_unreadable, stage_file
from bpformat._utils.filesystem import open_for_reading
from bpformat._utils.storage import to_location
from bpformat._utils.validation import validate_choice
from bpformat.errors import InputError, attribute_corruption_to
from bpformat.layouts.base import DatasetFile
from bpformat.layouts.container_file import open_container_file
from bpformat.typing import LAYOUTS, Layout, StrPath

if TYPE_CHECKING:
    from bpformat.core.batch import Batch
    from bpformat.core.metadata import DatasetMetadata

_LAYOUT_BY_SUFFIX: dict[str, Layout] = {".ercp.h5": "ercp", ".ercp.hdf5": "ercp", ".h5": "hdf5", ".hdf5": "hdf5"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".feather", ".xlsx", ".npy", ".npz")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def resolve_layout(path: StrPath, layout: Layout | None, default: Layout = "mapped") -> Layout:
    """Return `layout` if it is given, otherwise the layout that the suffix of `path` implies, or `default`."""
    if layout is not None:
        validate_choice("layout", layout, LAYOUTS)
    name = to_location(path).name.lower()
    if name.endswith(_TABLE_SUFFIXES):
        raise InputError(
            f"{path} has the suffix of a table format, but would contain codes; use the suffix .bitpaths, "
            "or use export or decode to write a table.",
            path=path,
        )
    return layout or next((implied for suffix, implied in _LAYOUT_BY_SUFFIX.items() if name.endswith(suffix)), default)


def write_dataset_file(
    path: StrPath,
    layout: Layout,
    metadata: "DatasetMetadata",
    batches: Iterable["Batch"],
    *,
    overwrite: bool,
    threads: int | None,
) -> None:
    """Write a file atomically. It replaces nothing unless it can be opened."""
    with stage_file(path, overwrite=overwrite) as temporary_file:
        _write_layout(temporary_file, layout, metadata, batches, overwrite=overwrite, threads=threads)
        check_readable(temporary_file, threads)


def check_readable(path: StrPath, threads: int | None = 1) -> None:
    """Raise unless a new file opens. This reads its metadata and its model, but not its rows."""
    with reject_if_unreadable(path), open_dataset_file(path, threads) as file:
        file.open_row_source()


def _write_layout(
    path: StrPath,
    layout: Layout,
    metadata: "DatasetMetadata",
    batches: Iterable["Batch"],
    *,
    overwrite: bool,
    threads: int | None,
) -> None:
    match layout:
        case "mapped":
            from bpformat.layouts.mapped.file import write_mapped

            write_mapped(path, metadata, batches, overwrite=overwrite, threads=threads)
        case "archive":
            from bpformat.layouts.archive.file import write_archive

            write_archive(path, metadata, batches, overwrite=overwrite, threads=threads)
        case "hdf5" | "ercp":
            from bpformat.layouts.hdf5.row_source import write_hdf5

            write_hdf5(path, layout, metadata, batches, overwrite=overwrite, threads=threads)
        case _:
            assert_never(layout)


def open_dataset_file(path: StrPath, threads: int | None = None) -> DatasetFile:
    """Open a dataset file. The layout is detected from its contents, not from its suffix."""
    path = to_location(path)
    with attribute_corruption_to(path), open_for_reading(path) as file:
        if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
            from bpformat.layouts.hdf5.file import Hdf5File

            return Hdf5File(path, file, threads)
        return open_container_file(path, threads)
