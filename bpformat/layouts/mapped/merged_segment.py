"""In-memory merging of small segments: the per-query overhead of an index equals a scan of many thousands of rows."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import allocate_aligned, lengths_to_offsets
from bpformat.core.segment import Segment
from bpformat.search.index import LANES, Index, SlotRows, compute_boxes
from bpformat.tables.arrays import decode_dictionary

_MAX_MERGED_BYTES = 1 << 24  # The limit on the code bytes that the first search copies.


def merge_trailing_segments(segments: Sequence[Segment], code_bytes: int, threads: int | None) -> Sequence[Segment]:
    """Replace as many trailing segments as are cheap to copy by one merged segment. Row order is preserved."""
    max_row_count = _MAX_MERGED_BYTES // max(code_bytes, 16)
    candidates = takewhile(lambda segment: not segment.is_full, reversed(segments))  # Merging copies the columns too.
    trailing_row_counts = np.cumsum([segment.stored_row_count + LANES for segment in candidates])
    merge_count = int((trailing_row_counts <= max_row_count).sum())
    if merge_count < 2:
        return segments
    return [*segments[:-merge_count], _MergedSegment(segments[-merge_count:], threads)]


class _MergedSegment(Segment):
    """The concatenated blocks of several segments. The padding lanes of each last block become slots with no rows."""

    def __init__(self, segments: Sequence[Segment], threads: int | None) -> None:
        *row_offsets, row_count = lengths_to_offsets([segment.stored_row_count for segment in segments]).tolist()
        super().__init__(row_count)
        self._segments, self._row_offsets, self._threads = segments, row_offsets, threads

    def __len__(self) -> int:
        return sum(map(len, self._segments))

    @cached_property
    def live_rows(self) -> np.ndarray | None:
        if len(self) == self.stored_row_count:
            return None
        return self._concatenate_indices(
            [segment.to_stored_rows(np.arange(len(segment), dtype=np.uint32)) for segment in self._segments]
        )

    @cached_property
    def index(self) -> Index:
        indexes = [segment.index for segment in self._segments]
        shape = sum(len(index.blocks) for index in indexes), *indexes[0].blocks.shape[1:]
        blocks = np.concatenate([index.blocks for index in indexes], out=allocate_aligned(shape, np.uint8))
        starts = [np.pad(index.slot_rows.offsets, (0, -index.slot_count % LANES), "edge")[:-1] for index in indexes]
        slot_offsets = np.append(self._concatenate_indices(starts), np.uint32(self.stored_row_count))
        row_indices = self._concatenate_indices([index.slot_rows.rows for index in indexes])
        return Index(blocks, SlotRows(slot_offsets, row_indices), compute_boxes(blocks, self._threads))

    def _load_column(self, position: int) -> pa.Array:
        return pa.concat_arrays([decode_dictionary(segment.read_stored_column(position)) for segment in self._segments])

    def _concatenate_indices(self, indices_per_segment: list[np.ndarray]) -> np.ndarray:
        """Concatenate one array per segment, adding the row offset of each segment to its values."""
        pairs = zip(indices_per_segment, self._row_offsets, strict=True)
        return np.concatenate([indices + offset for indices, offset in pairs])
