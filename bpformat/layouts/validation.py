"""Invariants of stored rows that apply to every layout."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bpformat._utils.arrays import split_range
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.errors import CorruptFileError, attribute_corruption_to, check_integrity
from bpformat.forest.paths import are_well_formed
from bpformat.forest.structure import Forest
from bpformat.tables.arrays import get_values
from bpformat.tables.ids import find_duplicate_ids
from bpformat.typing import Codes, StrPath

_PATHS_PER_CHUNK = 1 << 22


def validate_batches(path: StrPath, metadata: DatasetMetadata, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield each batch of a file after checking the invariants that queries rely on."""
    previous_id = -1
    with attribute_corruption_to(path):
        for batch in batches:
            check_padding_bits(metadata.model.forest, batch.codes[:, -1])
            for position, column in enumerate(batch.columns):
                check_no_missing(metadata, position, column)
            if metadata.id is None:
                ids = get_values(batch.ids)
                check_integrity(previous_id < ids[0] and (ids[:-1] < ids[1:]).all(), "automatic ids are out of order")
                previous_id = ids[-1]
            yield batch


def verify_batches(path: StrPath, row_source: RowSource) -> None:
    """Check the more expensive invariants that `validate_batches` skips."""
    metadata, id_chunks = row_source.metadata, []
    with attribute_corruption_to(path):
        for batch in row_source.iter_batches():
            check_paths(metadata.model.forest, batch.codes, row_source.threads)
            if metadata.id:
                id_chunks.append(batch.ids)
            elif (last_id := get_values(batch.ids)[-1]) >= metadata.next_id:
                raise CorruptFileError(f"automatic id {last_id} must be less than next_id={metadata.next_id}")
        if id_chunks:
            check_unique_ids(pa.concat_arrays(id_chunks))


def check_padding_bits(forest: Forest, last_bytes: NDArray[np.uint8]) -> None:
    """Check that the padding bits of codes are zero. Otherwise a distance could exceed its maximum."""
    if padding_mask := (1 << -forest.code_bits % 8) - 1:
        check_integrity(not (last_bytes & padding_mask).any(), "a code has nonzero padding bits")


def check_paths(forest: Forest, codes: Codes, threads: int | None) -> None:
    for row_range in split_range(len(codes), max(1, _PATHS_PER_CHUNK // forest.tree_count)):
        check_integrity(
            are_well_formed(forest, codes[row_range], threads).all(), "a code is not a valid path through the forest"
        )


def check_no_missing(metadata: DatasetMetadata, position: int, values: pa.Array) -> None:
    """Check the values of `metadata.fields[position]`. Kept columns may have missing values, and labels if declared."""
    if position > len(metadata.targets):
        return
    is_float = pa.types.is_floating(values.type)
    has_missing = values.null_count or (is_float and np.isnan(get_values(values)).any())
    check_integrity(not has_missing or (position > 0 and metadata.missing_labels), "an id or label is missing")
    if is_float and position > 0 and metadata.task == "regression":
        check_integrity(not np.isinf(get_values(values.drop_null())).any(), "a label is infinite")


def check_unique_ids(ids: pa.Array) -> None:
    check_integrity(len(find_duplicate_ids(ids)) == 0, "the id column has a duplicate id")
