"""Selection of the training sample."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import select_range
from bpformat.tables.chunks import Chunk
from bpformat.tables.inference.targets import encode_classes

_MIN_SAMPLE_ROWS_PER_CLASS = 32


def sample_row_indices(row_count: int, sample_size: int, seed: int, labels: pa.Array | None) -> np.ndarray:
    """Return sorted row indices: `sample_size` random rows, plus extra rows of each underrepresented class."""
    if row_count <= sample_size:
        return np.arange(row_count)
    rng = np.random.default_rng(seed)
    row_indices = np.sort(rng.choice(row_count, sample_size, replace=False))
    if labels is None:
        return row_indices
    classes = encode_classes(labels)
    class_count = int(classes.max()) + 1
    min_class_size = min(_MIN_SAMPLE_ROWS_PER_CLASS, max(1, sample_size // class_count))
    is_rare_class = np.bincount(classes[row_indices], minlength=class_count) < min_class_size
    rare_rows = rng.permutation(np.flatnonzero(is_rare_class[classes]))
    rare_rows = rare_rows[np.argsort(classes[rare_rows], kind="stable")]
    rank_in_class = np.arange(len(rare_rows)) - np.searchsorted(classes[rare_rows], classes[rare_rows])
    return np.union1d(row_indices, rare_rows[rank_in_class < min_class_size])


def take_rows(chunks: Iterable[Chunk], row_indices: np.ndarray) -> list[Chunk]:
    """Select rows from consecutive chunks. `row_indices` must be sorted and distinct."""
    selected_chunks, row_offset = [], 0
    for chunk in chunks:
        local_indices = select_range(row_indices, row_offset, chunk.row_count)
        row_offset += chunk.row_count
        if len(local_indices):
            selected_chunks.append(chunk if len(local_indices) == chunk.row_count else chunk.take(local_indices))
    return selected_chunks
