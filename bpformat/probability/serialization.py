"""Serialization of a tree's domains and distribution to and from a `.ptree` document."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpformat.container import pack_record, unpack_record
from bpformat.errors import CorruptFileError, InputError, check_integrity
from bpformat.probability.backoff import BackoffDistribution
from bpformat.probability.distribution import RowDistribution
from bpformat.probability.document import BINNED_TYPE, INTERVAL_TYPE, MAX_ROWS, read_document, write_document
from bpformat.probability.domain import ColumnDomain
from bpformat.probability.exact import ExactDistribution
from bpformat.probability.intervals import IntervalDomain
from bpformat.typing import IntArray, Record, StrPath


class TreeContent(NamedTuple):
    """The arguments of the `ProbabilityTree` constructor."""

    domains: Sequence[ColumnDomain]
    distribution: RowDistribution
    min_count: int
    column_levels: Sequence[int]


def write_tree(path: StrPath, content: TreeContent, *, overwrite: bool) -> None:
    """Write the lowest format version that can hold the tree."""
    domains, distribution, min_count, column_levels = content
    header_entries, body_entries = zip(*(domain.to_records() for domain in domains), strict=True)
    for header_entry, body_entry in zip(header_entries, body_entries, strict=True):
        if min_count == 1 and header_entry["type"] == INTERVAL_TYPE:
            body_entry.pop("bounds", None)  # They include the extreme values, which binning removes from the file.
    arrays = {name: _pack_array(array) for name, array in distribution.to_arrays().items()}
    body = pack_record({"columns": body_entries, "arrays": arrays})
    entries = {"rows": distribution.row_count, "min_count": min_count, "columns": header_entries, "body": body}
    if list(column_levels) != list(range(len(domains))):
        entries["order"] = list(column_levels)
    if isinstance(distribution, BackoffDistribution) and not distribution.has_replacement:
        entries["replacement"] = False
    write_document(path, entries, overwrite=overwrite)


def read_tree(path: StrPath) -> TreeContent:
    """Validate a file completely, and return its content."""
    document = read_document(path)
    try:
        domains, distribution = _parse_body(document)
    except (InputError, CorruptFileError) as error:
        raise CorruptFileError(error.reason.rstrip("."), path=path) from None
    return TreeContent(domains, distribution, document["min_count"], document.get("order", range(len(domains))))


def _parse_body(document: Record) -> tuple[list[ColumnDomain], RowDistribution]:
    row_count, min_count, header_entries = document["rows"], document["min_count"], document["columns"]
    body = unpack_record(document["body"])
    check_integrity(isinstance(body, dict) and isinstance(body.get("arrays"), dict), "the body has no 'arrays' map")
    body_entries = body.get("columns")
    check_integrity(
        isinstance(body_entries, list) and len(body_entries) == len(header_entries),
        f"the body's 'columns' must be an array of {len(header_entries)} entries, as in the header",
    )
    domains = [_parse_domain(*entries) for entries in zip(header_entries, body_entries, strict=True)]
    cardinalities = [len(domain) for domain in domains]
    array_names = ExactDistribution.ARRAY_NAMES if min_count == 1 else BackoffDistribution.ARRAY_NAMES
    arrays = {name: _unpack_array(name, body["arrays"].get(name)) for name in array_names}
    if min_count == 1:
        return domains, ExactDistribution.from_arrays(arrays, cardinalities, row_count)
    has_replacement = document.get("replacement", True)
    return domains, BackoffDistribution.from_arrays(
        arrays, cardinalities, row_count, min_count, has_replacement=has_replacement
    )


def _parse_domain(header_entry: Record, body_entry: Record) -> ColumnDomain:
    check_integrity(
        isinstance(body_entry, dict) and isinstance(body_entry.get("details"), list),
        f"'details' of column {header_entry['name']!r} must be an array",
    )
    is_binned = header_entry["type"] in (INTERVAL_TYPE, BINNED_TYPE)
    return (IntervalDomain if is_binned else ColumnDomain).from_records(header_entry, body_entry)


def _pack_array(array: IntArray) -> list[int | bytes]:
    width = np.min_scalar_type(array.max(initial=0)).itemsize
    return [width, array.astype(f"<u{width}", copy=False).tobytes()]


def _unpack_array(name: str, entry: object) -> IntArray:
    if not isinstance(entry, list) or list(map(type, entry)) != [int, bytes]:
        raise CorruptFileError(f"array {name!r} must be a pair of a width and binary data")
    width, data = entry
    check_integrity(
        width in (1, 2, 4, 8) and len(data) % width == 0,
        f"array {name!r} has the invalid width {width} for {len(data)} bytes",
    )
    array = np.frombuffer(data, f"<u{width}")
    check_integrity(int(array.max(initial=0)) <= MAX_ROWS, f"array {name!r} has a value above {MAX_ROWS}")
    return array
