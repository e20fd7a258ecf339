"""Encoding and decoding of chunks of rows. The first chunk trains a model, and each later chunk starts from a copy."""

import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from threading import Event

import numpy as np
import pyarrow as pa

from bpformat._utils.parallel import map_parallel
from bpformat._utils.validation import is_integer_in_range
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import check_integrity, parse_as
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.codes import RowModel
from bpformat.layouts.archive.columns import pack_columns, to_int64, unpack_columns
from bpformat.layouts.archive.splits import SplitTable
from bpformat.layouts.validation import check_no_missing
from bpformat.tables.arrays import from_numpy, get_values, is_text
from bpformat.typing import Codes

type ChunkSections = dict[str, bytes | np.ndarray | int]
"""The bytes of `codes`, `ids` and, if present, `labels` and `kept`. Consecutive automatic ids are the first id."""

_MAX_CHUNK_ROWS = 1 << 16
_MIN_CHUNK_ROWS = 1 << 10
_MAX_CHUNK_CODE_BITS = 1 << 28
_MAX_CHUNK_VALUES = 1 << 23
_LABEL_BIN_COUNT = 8


def compute_rows_per_chunk(metadata: DatasetMetadata) -> int:
    code_bits, field_count = metadata.model.forest.code_bits, len(metadata.fields)
    row_count = min(_MAX_CHUNK_ROWS, _MAX_CHUNK_CODE_BITS // code_bits, _MAX_CHUNK_VALUES // field_count)
    return max(row_count, _MIN_CHUNK_ROWS)


class ChunkCoder:
    """The state of a single pass over the chunks of one file."""

    def __init__(self, metadata: DatasetMetadata, threads: int | None) -> None:
        self._metadata, self._threads = metadata, threads
        labels_stop = 1 + len(metadata.targets)
        field_ranges = {"ids": slice(0, 1), "labels": slice(1, labels_stop), "kept": slice(labels_stop, None)}
        self._field_ranges = {name: fields for name, fields in field_ranges.items() if metadata.fields[fields]}
        self._trained_model: RowModel | None = None
        self._label_bin_edges: np.ndarray | None = None
        self._cancel_event = Event()

    def pack(self, batches: Iterable[Batch]) -> Generator[tuple[int, ChunkSections]]:
        """Encode each batch as one chunk, and yield its row count and sections."""
        return self._map_chunks(self._pack_chunk, batches)

    def unpack(self, chunks: Iterable[tuple[int, ChunkSections]]) -> Iterator[Batch]:
        """Decode the output of `pack`."""
        return self._map_chunks(self._unpack_chunk, chunks)

    def _map_chunks[Item, Result](
        self, function: Callable[[Item], Result], chunks: Iterable[Item]
    ) -> Generator[Result]:
        """Process the first chunk, on which the others depend, and then the others in parallel."""
        remaining = iter(chunks)
        try:
            yield from map(function, itertools.islice(remaining, 1))
            yield from map_parallel(function, remaining, self._threads)
        finally:
            self._cancel_event.set()  # After a KeyboardInterrupt, the threads stop at their next kernel call.

    def _pack_chunk(self, batch: Batch) -> tuple[int, ChunkSections]:
        sections: ChunkSections = {}
        for name, fields in self._field_ranges.items():
            if name == "ids" and self._metadata.id is None and is_consecutive(get_values(batch.ids)):
                sections[name] = int(get_values(batch.ids)[0])
            else:
                sections[name] = pack_columns(self._metadata.fields[fields], batch.columns[fields], self._cancel_event)
        coder = ArithmeticCoder(None, self._cancel_event)
        self._code_rows(coder, batch)
        sections["codes"] = coder.finish()
        return len(batch), sections

    def unpack_columns(self, chunk: tuple[int, ChunkSections], names: Iterable[str]) -> list[pa.Array]:
        """Decode the columns in some sections of a chunk. Unlike its codes, they depend on no other chunk."""
        row_count, sections = chunk
        metadata, expected_keys = self._metadata, [*self._field_ranges, "codes"]
        check_integrity(
            sections.keys() == set(expected_keys),
            f"a chunk has the keys {list(sections)!s:.200}, expected {expected_keys}",
        )
        columns = []
        for name in names:
            fields = self._field_ranges[name]
            if isinstance(section := sections[name], int):
                is_first_id = name == "ids" and metadata.id is None and is_integer_in_range(section)
                check_integrity(is_first_id, f"a chunk's {name!r} is {section}, expected a section")
                columns.append(from_numpy(np.arange(section, section + row_count)))
            else:
                columns += unpack_columns(metadata.fields[fields], section, row_count, self._cancel_event)
        return columns

    def _unpack_chunk(self, chunk: tuple[int, ChunkSections]) -> Batch:
        (row_count, sections), metadata = chunk, self._metadata
        columns = self.unpack_columns(chunk, self._field_ranges)
        empty_codes = np.zeros((row_count, metadata.model.forest.code_bytes), np.uint8)
        batch = Batch.from_columns(empty_codes, columns, len(metadata.targets))
        if batch.labels:  # The first target is a context for decoding the codes, so it is validated first.
            check_no_missing(metadata, 1, batch.labels[0])
        assert not isinstance(sections["codes"], int)  # `read_archive` checks that it is a section.
        coder = ArithmeticCoder(sections["codes"], self._cancel_event)
        codes = self._code_rows(coder, batch)
        coder.finish()
        return Batch(codes, batch.ids, batch.labels, batch.kept)

    def _code_rows(self, coder: ArithmeticCoder, batch: Batch) -> Codes:
        if self._trained_model is None:
            with parse_as("forest") if coder.is_decoding else nullcontext():
                model = self._trained_model = RowModel(SplitTable(self._metadata.model.forest), len(batch))
        else:
            model = self._trained_model.copy()
        hints = self._compute_hints(batch.labels[0]) if batch.labels else np.zeros(len(batch), np.int64)
        return model.code_chunk(coder, batch.codes, hints)

    def _compute_hints(self, labels: pa.Array) -> np.ndarray:
        """Return an integer per row: a hash of its class, or its label's bin among the first chunk's quantiles."""
        if is_text(labels.type):
            encoded = labels.dictionary_encode()
            checksums = [zlib.crc32(text.encode()) for text in encoded.dictionary.to_pylist()]
            return np.array(checksums, np.int64)[get_values(encoded.indices)]
        integers = to_int64(labels)
        if self._metadata.task == "classification":
            return integers ^ integers >> 32  # Float classes may differ only in their high bits.
        if self._label_bin_edges is None:
            ranks = np.arange(1, _LABEL_BIN_COUNT) * len(integers) // _LABEL_BIN_COUNT
            self._label_bin_edges = np.sort(integers)[ranks]
        return np.searchsorted(self._label_bin_edges, integers)


def is_consecutive(ids: np.ndarray) -> bool:
    return is_integer_in_range(int(ids[0])) and bool((np.diff(ids) == 1).all())
