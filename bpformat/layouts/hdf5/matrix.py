"""The CSR node-indicator matrix that an ERCP file stores in addition to the codes."""

from collections.abc import Iterable, Iterator

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat.errors import check_integrity
from bpformat.forest.ercp import build_node_indicator
from bpformat.forest.paths import codes_to_leaves
from bpformat.forest.structure import Forest
from bpformat.layouts.hdf5.store import Hdf5Reader, Hdf5Writer
from bpformat.typing import Codes

type _CsrChunk = dict[str, np.ndarray]
"""The values that some rows add to each CSR array, by dataset name."""

_MAX_ENTRIES_PER_CHUNK = 1 << 22


class MatrixWriter:
    def __init__(self, writer: Hdf5Writer, forest: Forest, threads: int | None) -> None:
        self._writer, self._forest, self._threads = writer, forest, threads
        empty_chunk = _build_empty_chunk(forest)
        self._arrays = {name: writer.create_array(name, array.dtype) for name, array in empty_chunk.items()}
        self._arrays["ercp/indptr"].append_rows(np.zeros(1, np.int64))

    def append_codes(self, codes: Codes) -> None:
        for chunk in _iter_chunks(self._forest, codes, self._arrays["ercp/indices"].row_count, self._threads):
            for name, array in chunk.items():
                self._arrays[name].append_rows(array)

    def finish(self) -> None:
        row_count = self._arrays["ercp/indptr"].row_count - 1
        self._writer.write_array("ercp/shape", np.array([row_count, self._forest.node_count], np.int64))


def verify_matrix(
    reader: Hdf5Reader, forest: Forest, code_batches: Iterable[Codes], row_count: int, threads: int | None
) -> None:
    """Check that the stored matrix equals the one computed from the codes."""
    reason = "the node-indicator matrix does not match the codes"
    arrays = {name: reader.open_array(name) for name in _build_empty_chunk(forest)}
    check_integrity(reader.open_array("ercp/shape").read_all().tolist() == [row_count, forest.node_count], reason)
    check_integrity(arrays["ercp/indptr"].read_rows(1).tolist() == [0], reason)
    entry_count = 0
    for codes in code_batches:
        for chunk in _iter_chunks(forest, codes, entry_count, threads):
            for name, expected in chunk.items():
                check_integrity(np.array_equal(arrays[name].read_rows(len(expected)), expected), reason)
            entry_count += len(chunk["ercp/indices"])
    expected_shapes = [(entry_count,), (entry_count,), (row_count + 1,)]
    check_integrity([array.shape for array in arrays.values()] == expected_shapes, reason)


def _iter_chunks(forest: Forest, codes: Codes, entry_offset: int, threads: int | None) -> Iterator[_CsrChunk]:
    """Yield the chunks that `codes` add to a matrix that already has `entry_offset` entries."""
    rows_per_chunk = max(1, _MAX_ENTRIES_PER_CHUNK // (forest.code_bits + forest.tree_count))
    for row_range in split_range(len(codes), rows_per_chunk):
        chunk = _build_chunk(forest, codes_to_leaves(forest, codes[row_range], threads), entry_offset, threads)
        entry_offset += len(chunk["ercp/indices"])
        yield chunk


def _build_empty_chunk(forest: Forest) -> _CsrChunk:
    return _build_chunk(forest, np.zeros((0, forest.tree_count), np.int32), entry_offset=0, threads=1)


def _build_chunk(forest: Forest, leaves: np.ndarray, entry_offset: int, threads: int | None) -> _CsrChunk:
    matrix = build_node_indicator(forest, leaves, threads)
    return {
        "ercp/data": matrix.data,
        "ercp/indices": matrix.indices.astype(np.int32, copy=False),
        "ercp/indptr": entry_offset + matrix.indptr[1:].astype(np.int64),
    }
