"""Extended chunks, for lossless columns and long text. Each is independent, and omits codes that its values imply."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.parallel import map_parallel
from bpformat._utils.validation import is_integer_in_range
from bpformat.container import Section, Snapshot
from bpformat.core.batch import Batch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.errors import attribute_corruption_to, check_integrity, parse_as
from bpformat.layouts.archive.chunks import ChunkSections, is_consecutive
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.codes import RowModel
from bpformat.layouts.archive.splits import SplitTable
from bpformat.layouts.archive.values import decode_columns, encode_columns
from bpformat.layouts.validation import check_no_missing
from bpformat.tables.arrays import from_numpy, get_values
from bpformat.typing import Codes, Record

_MAX_CHUNK_ROWS = 1 << 17
_MAX_CHUNK_CELLS = 1 << 24
_MAX_CHUNK_CODE_BITS = 1 << 28


def compute_max_chunk_rows(metadata: DatasetMetadata) -> int:
    """Return the format's limit on the rows of a chunk, which bounds the memory needed to decode it."""
    column_count = max(len(metadata.fields), len(metadata.model.schema.features))
    code_bits = metadata.model.forest.code_bits
    return max(1, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_CELLS // column_count, _MAX_CHUNK_CODE_BITS // code_bits))


def pack_value_chunk(metadata: DatasetMetadata, batch: Batch, threads: int | None) -> ChunkSections:
    """Encode a batch as one chunk."""
    sections: ChunkSections = {"rows": len(batch)}
    if metadata.id is None and is_consecutive(get_values(batch.ids)):
        sections["ids"] = int(get_values(batch.ids)[0])
    else:
        sections["ids"] = encode_columns([metadata.id_field], [batch.ids], threads)
    sections["values"] = encode_columns(metadata.fields[1:], batch.columns[1:], threads)
    recomputed_codes = _recompute_codes(metadata, batch.columns, threads)
    if recomputed_codes is None or not np.array_equal(recomputed_codes, batch.codes):
        coder = ArithmeticCoder()
        _code_rows(coder, SplitTable(metadata.model.forest), batch.codes)
        sections["codes"] = coder.finish()
    return sections


def _code_rows(coder: ArithmeticCoder, splits: SplitTable, codes: Codes) -> Codes:
    return RowModel(splits, len(codes)).code_chunk(coder, codes, np.zeros(len(codes), np.int64))


def _recompute_codes(metadata: DatasetMetadata, columns: Sequence[pa.Array], threads: int | None) -> Codes | None:
    """Encode the stored values, or return None if a feature that the forest tests is not stored in its own type."""
    model = metadata.model
    positions = metadata.exact_features
    feature_matrix = np.zeros((len(columns[ID_COLUMN]), len(model.schema.features)), order="F")
    for index in model.used_features.tolist():
        feature = model.schema.features[index]
        if (
            feature.name not in positions
            or (values := feature.encode_stored_array(columns[positions[feature.name]])) is None
        ):
            return None
        feature_matrix[:, index] = values
    return model.encode_matrix(feature_matrix, threads)


class ValueChunkReader:
    """Decodes the chunks of one file, in any order."""

    def __init__(
        self, snapshot: Snapshot, metadata: DatasetMetadata, records: list[Record], threads: int | None
    ) -> None:
        self._snapshot, self._metadata, self._records, self._threads = snapshot, metadata, records, threads
        max_rows = compute_max_chunk_rows(metadata)
        for record in records:
            check_integrity(record.keys() - {"codes"} == {"rows", "ids", "values"}, "a chunk has unexpected keys")
            check_integrity(is_integer_in_range(record["rows"], 1, max_rows), "a chunk's row count exceeds the limit")
        # Each chunk needs a distinct section, so the file size bounds the row count that a file can declare.
        sections = {record["values"] for record in records if isinstance(record["values"], Section)}
        check_integrity(len(sections) == len(records), "chunks share a values section")
        self.row_offsets = lengths_to_offsets([record["rows"] for record in records])

    def read_ids(self, index: int) -> pa.Array:
        metadata, record = self._metadata, self._records[index]
        with attribute_corruption_to(self._snapshot.path):
            if isinstance(first_id := record["ids"], int):
                is_valid = metadata.id is None and is_integer_in_range(first_id)
                check_integrity(is_valid, f"a chunk's 'ids' is {first_id}, expected a section")
                return from_numpy(np.arange(first_id, first_id + record["rows"]))
            [ids] = decode_columns([metadata.id_field], self._snapshot.read(record["ids"]), record["rows"], 1)
            check_no_missing(metadata, ID_COLUMN, ids)
        return ids

    def iter_columns(self, indices: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Yield the columns of each of these chunks, without computing codes."""
        return map_parallel(self._read_columns, indices, self._threads)

    def iter_batches(self, indices: Sequence[int]) -> Iterator[Batch]:
        return map_parallel(self._read_batch, indices, self._threads)

    def _read_columns(self, index: int) -> list[pa.Array]:
        metadata, record = self._metadata, self._records[index]
        with attribute_corruption_to(self._snapshot.path):
            data = self._snapshot.read(record["values"])
            columns = [self.read_ids(index), *decode_columns(metadata.fields[1:], data, record["rows"], self._threads)]
            for position in metadata.label_columns:
                check_no_missing(metadata, position, columns[position])
        return columns

    def _read_batch(self, index: int) -> Batch:
        metadata, record = self._metadata, self._records[index]
        columns = self._read_columns(index)
        with attribute_corruption_to(self._snapshot.path):
            if "codes" in record:
                coder = ArithmeticCoder(self._snapshot.read(record["codes"]))
                empty_codes = np.zeros((record["rows"], metadata.model.forest.code_bytes), np.uint8)
                codes: Codes | None = _code_rows(coder, self._splits, empty_codes)
                coder.finish()
            else:
                codes = _recompute_codes(metadata, columns, self._threads)
            check_integrity(codes is not None, "a chunk has no codes, and they do not follow from its values")
        assert codes is not None
        return Batch.from_columns(codes, columns, len(metadata.targets))

    @cached_property
    def _splits(self) -> SplitTable:
        with parse_as("forest"):
            return SplitTable(self._metadata.model.forest)
