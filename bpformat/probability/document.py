"""The `.ptree` document of `spec/ptree.md`: a header that describes a tree, a packed body, and a checksum.

This module imports neither numba, pandas nor pyarrow, so that `bpformat info` starts quickly.
"""

import zlib

import msgpack

from bpformat._utils.atomic_write import reject_if_unreadable, stage_file
from bpformat._utils.limits import MAX_COLUMNS
from bpformat._utils.storage import to_location
from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import CorruptFileError, UnsupportedVersionError
from bpformat.typing import Record, StrPath

VERSION = 3
"""The latest version. Version 2 is never assigned."""
INTERVAL_TYPE = "interval"
"""The type of a column of numbers with explicit bins."""
BINNED_TYPE = "binned"
"""The type of any other binned column."""
MAX_ROWS = (1 << 53) - 1
MAX_CARDINALITY = (1 << 31) - 1
FORMAT = "bpformat.ptree"
_SIGNATURE = msgpack.packb("format") + msgpack.packb(FORMAT)
MAGIC_BYTES = 1 + len(_SIGNATURE)
_CHECKSUM_BYTES = 4


def is_ptree(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` (at least `MAGIC_BYTES` long) is a probability tree."""
    return prefix[1:MAGIC_BYTES] == _SIGNATURE and 0x80 <= prefix[0] <= 0x8F


def read_info(path: StrPath) -> Record:
    """Verify the checksum of a file and summarize its header."""
    document = read_document(path)
    return {
        "format": "ptree",
        "version": document["version"],
        "kind": get_tree_kind(document["min_count"]),
        "rows": document["rows"],
        "min_count": document["min_count"],
        "columns": [{key: column[key] for key in ("name", "type", "values")} for column in document["columns"]],
        "bytes": to_location(path).stat().st_size,
    }


def get_tree_kind(min_count: int) -> str:
    """Return the `kind` that `info` reports. Its spelling is part of the public output."""
    return "exact" if min_count == 1 else "generalising"


def write_document(path: StrPath, entries: Record, *, overwrite: bool) -> None:
    """Write `entries` atomically, after the format and version and before the checksum."""
    document = {"format": FORMAT, "version": _get_min_version(entries), **entries, "crc32": bytes(_CHECKSUM_BYTES)}
    payload = msgpack.packb(document)[:-_CHECKSUM_BYTES]
    with stage_file(path, overwrite=overwrite) as temporary_file:
        temporary_file.path.write_bytes(payload + _compute_checksum(payload))
        with reject_if_unreadable(temporary_file):
            read_document(temporary_file)


def read_document(path: StrPath) -> Record:
    """Read a document and validate its checksum and header. The body remains packed."""
    with to_location(path).open("rb") as file:
        prefix = file.read(MAGIC_BYTES)
        if not is_ptree(prefix):
            raise CorruptFileError(
                "the .ptree signature is missing or corrupt", path=path, summary="is not a probability tree"
            )
        data = prefix + file.read()
    try:
        # Scan first, because msgpack allocates a list of the declared length before it reads the items.
        unpacker = msgpack.Unpacker(max_buffer_size=len(data))
        unpacker.feed(data)
        unpacker.skip()
        document = msgpack.unpackb(data)
    except (msgpack.UnpackException, ValueError, OverflowError) as error:
        raise CorruptFileError(f"expected exactly one msgpack document ({type(error).__name__})", path=path) from None
    version = document.get("version")
    if type(version) is int and version > 1 and version != VERSION:
        raise UnsupportedVersionError(f"probability tree version {version}, expected 1 or {VERSION}", path=path)
    if not document.get("crc32") == data[-_CHECKSUM_BYTES:] == _compute_checksum(data[:-_CHECKSUM_BYTES]):
        raise CorruptFileError("the checksum does not match", path=path)
    if not _has_valid_header(document):
        raise CorruptFileError("the header is malformed", path=path)
    return document


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES, "little")


def _has_valid_header(document: Record) -> bool:
    columns = document.get("columns")
    return (
        is_integer_in_range(document.get("version"), 1, VERSION)
        and is_integer_in_range(document.get("rows"), 1, MAX_ROWS)
        and is_integer_in_range(document.get("min_count"), 1, document["rows"])
        and type(document.get("body")) is bytes
        and isinstance(columns, list)
        and 1 <= len(columns) <= MAX_COLUMNS
        and all(map(_is_valid_column_entry, columns))
        and len({str(column["name"]) for column in columns}) == len(columns)
        and ("order" not in document or _is_permutation(document["order"], len(columns)))
        and type(document.get("replacement", True)) is bool
        and document["version"] >= _get_min_version(document)
    )


def _get_min_version(document: Record) -> int:
    is_extended = "order" in document or any(column["type"] == BINNED_TYPE for column in document["columns"])
    return VERSION if is_extended else 1


def _is_permutation(order: object, length: int) -> bool:
    return isinstance(order, list) and set(map(type, order)) == {int} and sorted(order) == list(range(length))


def _is_valid_column_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and type(entry.get("name")) in (str, int)
        and type(entry.get("type")) is str
        and is_integer_in_range(entry.get("values"), 1, MAX_CARDINALITY)
    )
