"""Writing and reading one segment of the mapped layout."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from bpformat._utils.arrays import split_range
from bpformat._utils.validation import is_integer_in_range
from bpformat.container import ContainerWriter, Section, Snapshot, Transaction
from bpformat.core.batch import Batch
from bpformat.core.metadata import ID_COLUMN, DatasetMetadata
from bpformat.core.segment import Segment
from bpformat.errors import attribute_corruption_to, check_integrity, parse_as
from bpformat.layouts.mapped.id_lookup import build_lookup, may_contain_any
from bpformat.layouts.mapped.patch import Patch, apply_patches
from bpformat.layouts.validation import check_no_missing, check_padding_bits, check_paths
from bpformat.search.index import AND_MASK, LANES, MAX_ROWS, OR_MASK, Index, SlotRows, compute_boxes, count_boxes
from bpformat.tables.arrays import from_numpy, get_null_mask, get_values
from bpformat.tables.buffers import from_buffers, to_buffers
from bpformat.tables.field import Field
from bpformat.typing import IntArray, Record

type SectionWriter = ContainerWriter | Transaction

_BOXES_VERSION = 1
_MAX_BOX_BYTES_PER_ROW = 7  # Larger boxes are not stored: the first search computes them.
_MIN_LOOKUP_ROWS = 1024  # With fewer rows, reading the id column is as fast as the lookup.
_VERIFY_CHUNK_BYTES = 1 << 24


def write_segment(writer: SectionWriter, metadata: DatasetMetadata, batch: Batch, threads: int | None) -> Record:
    """Write `batch` as a new segment, and return its manifest record."""
    from bpformat.search.index_builder import build_index

    index = build_index(batch.codes, threads)
    is_slot_start = np.zeros(len(batch), bool)
    is_slot_start[index.slot_rows.offsets[:-1]] = True
    index_record: Record = {
        "rows": writer.add_section(index.slot_rows.rows),
        "firsts": writer.add_section(np.packbits(is_slot_start)),
    }
    if index.boxes.nbytes <= _MAX_BOX_BYTES_PER_ROW * len(batch):
        index_record |= {"version": _BOXES_VERSION, "boxes": writer.add_section(index.boxes)}
    label_records = [_write_column(writer, column) for column in batch.labels]
    kept_records = [_write_column(writer, column) for column in batch.kept]
    write_ids = _write_automatic_ids if metadata.id is None else _write_explicit_ids
    return {
        "rows": len(batch),
        "codes": writer.add_section(index.blocks),
        "index": index_record,
        "ids": write_ids(writer, batch.ids),
        "labels": label_records,
        "kept": kept_records,
    } | ({"full": True} if batch.is_full else {})


def list_column_records(segment_record: Record) -> list[Record]:
    """Return the column records of a segment, in the order of `DatasetMetadata.fields`."""
    return [segment_record["ids"], *segment_record["labels"], *segment_record["kept"]]


def list_patch_records(segment_record: Record) -> list[Record]:
    return [patch for column in list_column_records(segment_record) for patch in column.get("patches", ())]


def write_patch(writer: SectionWriter, patch: Patch) -> Record:
    return {"rows": writer.add_section(patch.rows.astype("<u4"))} | _write_column(writer, patch.values)


def _write_automatic_ids(writer: SectionWriter, ids: pa.Array) -> Record:
    values = get_values(ids)
    jump_rows = np.flatnonzero(np.diff(values) != 1) + 1
    record: Record = {"first": int(values[0])}
    if len(jump_rows):
        record["jump_rows"] = writer.add_section(jump_rows.astype("<u4"))
        record["jump_ids"] = writer.add_section(values[jump_rows])
    return record


def _write_explicit_ids(writer: SectionWriter, ids: pa.Array) -> Record:
    record = _write_buffers(writer, ids)
    if len(ids) >= _MIN_LOOKUP_ROWS:
        record["lookup"] = {name: writer.add_section(array) for name, array in build_lookup(ids).items()}
    return record


def _write_column(writer: SectionWriter, column: pa.Array) -> Record:
    """Write a column, dictionary-encoded if that is smaller."""
    # Floats are compared by their bits, because Arrow treats all NaNs as one value.
    key_type = pa.type_for_alias(f"int{column.type.bit_width}") if pa.types.is_floating(column.type) else column.type
    encoded = column.view(key_type).dictionary_encode(null_encoding="encode")
    dictionary = encoded.dictionary.view(column.type)
    index_dtype = _select_index_dtype(len(dictionary))
    has_high_cardinality = len(dictionary) * 2 > len(column)
    is_narrow = pa.types.is_primitive(column.type) and column.type.bit_width <= 8 * index_dtype.itemsize
    if has_high_cardinality or is_narrow:
        return _write_buffers(writer, column)
    indices_section = writer.add_section(get_values(encoded.indices).astype(index_dtype))
    return _write_buffers(writer, dictionary) | {"values": len(dictionary), "picks": indices_section}


def _write_buffers(writer: SectionWriter, column: pa.Array) -> Record:
    return {name: writer.add_section(buffer) for name, buffer in to_buffers(column).items()}


def _select_index_dtype(dictionary_size: int) -> np.dtype:
    return np.min_scalar_type(max(0, dictionary_size - 1))


class MappedSegment(Segment):
    """A segment in a memory-mapped file.

    The constructor validates the record and must run inside `parse_as`. Each section is validated on first use.
    """

    def __init__(self, snapshot: Snapshot, metadata: DatasetMetadata, record: Record) -> None:
        row_count = record["rows"]
        check_integrity(
            is_integer_in_range(row_count, 1, MAX_ROWS),
            f"a segment must have 1 to {MAX_ROWS} rows, got {row_count!r:.40}",
        )
        super().__init__(row_count)
        self.record, self.is_full = record, record.get("full") is True
        self._snapshot, self._metadata = snapshot, metadata
        self._unpatched_cache: dict[int, pa.Array] = {}
        self._patch_cache: dict[int, list[Patch]] = {}
        check_integrity(
            len(record["labels"]) == len(metadata.targets) and len(record["kept"]) == len(metadata.kept),
            "the columns of a segment do not match the description",
        )
        self._column_records = list_column_records(record)
        check_integrity(
            all(isinstance(column, dict) for column in self._column_records), "a column record is not a map"
        )
        check_integrity(
            "patches" not in record["ids"]
            and all(isinstance(column.get("patches", []), list) for column in self._column_records)
            and all(isinstance(patch, dict) for patch in list_patch_records(record)),
            "'patches' must be a list of maps, in a label or kept column",
        )
        check_integrity(
            record["index"]["rows"].length == 4 * row_count, f"the segment index does not match its {row_count} rows"
        )
        self.deletion_sections: list[Section] = list(record.get("deleted", ()))
        check_integrity(
            all(section.length and section.length % 4 == 0 for section in self.deletion_sections),
            "the size of a deletion list is not a positive multiple of 4 bytes",
        )
        self._deleted_count = sum(section.length for section in self.deletion_sections) // 4
        check_integrity(self._deleted_count <= row_count, "a segment has more deletions than rows")
        self.id_range = range(0)
        """The range that contains the segment's automatic ids. It ends at the first id of the next segment."""

    def __len__(self) -> int:
        return self.stored_row_count - self._deleted_count

    @cached_property
    def deleted_rows(self) -> NDArray[np.uint32]:
        """The stored indices of the deleted rows, in the order of `deletion_sections`."""
        with self._parse_as("deletion list"):
            chunks = [self._read_array(section, "<u4") for section in self.deletion_sections]
            row_indices = np.concatenate([np.zeros(0, "<u4"), *chunks])
            sorted_indices = np.append(np.sort(row_indices), self.stored_row_count)
            check_integrity(
                (sorted_indices[1:] > sorted_indices[:-1]).all(), "a deleted row index is duplicated or out of range"
            )
        return row_indices

    @cached_property
    def live_rows(self) -> np.ndarray | None:
        if not self._deleted_count:
            return None
        return np.delete(np.arange(self.stored_row_count, dtype=np.uint32), self.deleted_rows)

    def exclude_rows(self, stored_rows: IntArray) -> Self:
        """Return a view in which these live rows follow the others in `deleted_rows`."""
        view = copy.copy(self)
        view.deleted_rows = np.append(self.deleted_rows, stored_rows.astype("<u4"))
        view._deleted_count = len(view.deleted_rows)
        vars(view).pop("live_rows", None)
        return view

    def take_stored_values(self, position: int, stored_rows: np.ndarray) -> pa.Array:
        """Take values without building the whole column, if that would be a copy."""
        if position in self._column_cache:
            return super().take_stored_values(position, stored_rows)
        if position == ID_COLUMN and self._metadata.id is None:
            row_offsets, first_ids = self._consecutive_id_ranges
            range_indices = row_offsets.searchsorted(stored_rows, "right") - 1
            return from_numpy(first_ids[range_indices] + (stored_rows - row_offsets[range_indices]))
        if not (patches := self.read_patches(position)):
            return super().take_stored_values(position, stored_rows)
        rows, order = np.unique(stored_rows, return_inverse=True)
        base = Patch(rows, self.read_unpatched_column(position).take(from_numpy(rows)))
        return apply_patches(base, patches).take(from_numpy(order))

    def read_unpatched_column(self, position: int) -> pa.Array:
        if position not in self._unpatched_cache:
            self._unpatched_cache[position] = self._load_unpatched_column(position)
        return self._unpatched_cache[position]

    def read_patches(self, position: int) -> list[Patch]:
        """Return the patches of a column, oldest first."""
        if position not in self._patch_cache:
            records = self._column_records[position].get("patches", ())
            self._patch_cache[position] = [self._load_patch(position, record) for record in records]
        return self._patch_cache[position]

    @cached_property
    def index(self) -> Index:
        index_record, forest = self.record["index"], self._metadata.model.forest
        block_shape = forest.code_bytes, LANES
        with self._parse_as("index"):
            slot_rows = self._read_slot_rows()
            slot_count = len(slot_rows.offsets) - 1
            blocks = self._read_array(self.record["codes"], "u1").reshape(-(-slot_count // LANES), *block_shape)
            last_lanes = blocks[-1, :, (slot_count - 1) % LANES :]
            check_integrity((last_lanes == last_lanes[:, :1]).all(), "the padding lanes do not repeat the last code")
            if index_record.get("version") == _BOXES_VERSION:
                boxes = self._read_array(index_record["boxes"], "u1").reshape(count_boxes(slot_count), 3, *block_shape)
            else:
                boxes = compute_boxes(blocks, self._snapshot.threads)
            check_padding_bits(forest, blocks[:, -1])
            check_padding_bits(forest, boxes[:, :, -1])
        return Index(blocks, slot_rows, boxes)

    def iter_batches(self, metadata: DatasetMetadata) -> Iterator[Batch]:
        yield from super().iter_batches(metadata)
        self._snapshot.release_pages()  # A pass over the file then keeps only one segment resident.

    def locate_automatic_ids(self, ids: IntArray) -> IntArray:
        """Return the stored indices of the rows, including deleted ones, that have one of `ids`."""
        ids = ids[(ids >= self.id_range.start) & (ids < self.id_range.stop)]
        if not len(ids):
            return ids
        row_offsets, first_ids = self._consecutive_id_ranges
        range_indices = first_ids.searchsorted(ids, "right") - 1
        row_indices = row_offsets[range_indices] + (ids - first_ids[range_indices])
        return row_indices[row_indices < row_offsets[range_indices + 1]]

    def locate_explicit_ids(self, ids: pa.Array, sorted_hashes: NDArray[np.uint64]) -> IntArray:
        """Return the stored indices of the rows, including deleted ones, whose id column has one of `ids`."""
        import pyarrow.compute as pc

        if "lookup" in self.record["ids"]:
            with self._parse_as("id lookup"):
                lookup_record = self.record["ids"]["lookup"]
                check_integrity(
                    lookup_record["tags"].length == 4 * self.stored_row_count,
                    "the id lookup does not match the row count",
                )
                # `read` would verify the entire section, but each bucket has a separate checksum.
                unverified_tags = self._snapshot.read_unverified(lookup_record["tags"]).view("<u4")
                bucket_table = self._read_array(lookup_record["buckets"], "<u4")
                if not may_contain_any(bucket_table, unverified_tags, sorted_hashes):
                    return np.zeros(0, np.int64)
        return np.flatnonzero(~get_null_mask(pc.index_in(self.read_stored_column(ID_COLUMN), ids)))

    def verify(self) -> None:
        """Check the invariants that queries assume without checking."""
        index, forest, threads = self.index, self._metadata.model.forest, self._snapshot.threads
        masks = [AND_MASK, OR_MASK]
        boxes_match = np.array_equal(index.boxes[:, masks], compute_boxes(index.blocks, threads)[:, masks])
        check_integrity(boxes_match, "the index does not match the codes")
        for slot_range in split_range(index.slot_count, max(1, _VERIFY_CHUNK_BYTES // forest.code_bytes)):
            check_paths(forest, index.take_slot_codes(np.arange(slot_range.start, slot_range.stop)), threads)
        _ = self.deleted_rows  # Loading validates the deletion lists and the columns.
        for position in range(len(self._metadata.fields)):
            self.read_stored_column(position)
        if "lookup" in self.record["ids"]:
            with parse_as("id lookup"):
                for name, expected in build_lookup(self.read_stored_column(ID_COLUMN)).items():
                    actual = self._read_array(self.record["ids"]["lookup"][name], "<u4")
                    check_integrity(np.array_equal(actual, expected.ravel()), "the id lookup does not match the ids")

    def _read_slot_rows(self) -> SlotRows:
        row_count = self.stored_row_count
        row_indices = self._read_array(self.record["index"]["rows"], "<u4")
        start_bitmap = self._read_array(self.record["index"]["firsts"], "u1")
        check_integrity(
            len(start_bitmap) == -(-row_count // 8) and start_bitmap[0] & 0x80,
            f"the segment index does not match its {row_count} rows",
        )
        is_slot_start = np.unpackbits(start_bitmap, count=row_count).view(bool)
        is_indexed = np.zeros(row_count, bool)
        is_indexed[row_indices] = True
        check_integrity(
            is_indexed.all() and (is_slot_start[1:] | (row_indices[1:] > row_indices[:-1])).all(),
            "the index must contain each row once, in increasing order within a slot",
        )
        return SlotRows(np.flatnonzero(np.append(is_slot_start, True)).astype(np.uint32), row_indices)

    def _load_column(self, position: int) -> pa.Array:
        column, patches = self.read_unpatched_column(position), self.read_patches(position)
        return apply_patches(Patch(np.arange(len(column), dtype=np.uint32), column), patches) if patches else column

    def _load_unpatched_column(self, position: int) -> pa.Array:
        row_count = self.stored_row_count
        if position == ID_COLUMN and self._metadata.id is None:
            row_offsets, first_ids = self._consecutive_id_ranges
            return from_numpy(np.repeat(first_ids - row_offsets[:-1], np.diff(row_offsets)) + np.arange(row_count))
        return self._read_column_record(position, self._column_records[position], row_count)

    def _load_patch(self, position: int, record: Record) -> Patch:
        with self._parse_as("patch"):
            rows = self._read_array(record["rows"], "<u4")
            check_integrity(
                len(rows) and (rows[1:] > rows[:-1]).all() and rows[-1] < self.stored_row_count,
                "the row indices of a patch must be increasing and in range",
            )
        return Patch(rows, self._read_column_record(position, record, len(rows)))

    def _read_column_record(self, position: int, record: Record, row_count: int) -> pa.Array:
        field = self._metadata.fields[position]
        with self._parse_as(f"column {field.name!r}"):
            is_dictionary = position > 0 and "values" in record
            value_count = record["values"] if is_dictionary else row_count
            check_integrity(
                is_integer_in_range(value_count, 1, row_count),
                f"column {field.name!r} must have 1 to {row_count} dictionary values, got {value_count!r:.40}",
            )
            values = self._read_values(field, record, value_count)
            check_no_missing(self._metadata, position, values)
            if not is_dictionary:
                return values
            indices = self._read_array(record["picks"], _select_index_dtype(value_count)).reshape(row_count)
            check_integrity(indices.max() < value_count, f"column {field.name!r} has a dictionary index out of range")
            return pa.DictionaryArray.from_arrays(from_numpy(indices), values, safe=False)

    @cached_property
    def _consecutive_id_ranges(self) -> tuple[IntArray, IntArray]:
        """The ranges of consecutive automatic ids: their row offsets (ending with the row count) and first ids."""
        record, stop_id = self.record["ids"], self.id_range.stop
        row_offsets = np.array([0, self.stored_row_count])
        first_ids = np.array([self.id_range.start])
        with self._parse_as("id list"):
            if "jump_rows" in record:
                row_offsets = np.insert(row_offsets, 1, self._read_array(record["jump_rows"], "<u4"))
                jump_ids = self._read_array(record["jump_ids"], "<i8")
                first_ids = np.append(first_ids, jump_ids).reshape(len(row_offsets) - 1)
            lengths = np.diff(row_offsets)
            capacities = np.diff(first_ids.clip(-1, stop_id), append=stop_id)
            check_integrity(((lengths > 0) & (lengths <= capacities)).all(), "automatic ids are out of order")
        return row_offsets, first_ids

    def _read_values(self, field: Field, record: Record, value_count: int) -> pa.Array:
        buffer_names = [name for name in record if name in ("data", "offsets", "missing")]
        buffers = {name: self._read_array(record[name], "u1") for name in buffer_names}
        if "type" not in record:
            return from_buffers(field, value_count, buffers)
        # The field was promoted after this segment was written.
        stored_field = Field.from_record([field.name, record["type"]])
        check_integrity(
            stored_field.is_number and field.is_number and np.can_cast(stored_field.type, field.type),
            f"column {field.name!r} is stored as {stored_field.type}, which is not narrower than {field.type}",
        )
        return from_buffers(stored_field, value_count, buffers).cast(field.arrow_type)

    @contextmanager
    def _parse_as(self, component: str) -> Iterator[None]:
        with attribute_corruption_to(self._snapshot.path), parse_as(component):
            yield

    def _read_array(self, section: Section, dtype: DTypeLike) -> np.ndarray:
        return self._snapshot.read(section).view(dtype)
