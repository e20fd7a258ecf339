"""The labels of a search's hits, summed for each distinct code, from which the votes for any smaller k follow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.search.searcher import Hits, unpack_hit_keys
from bpformat.search.slot_labels import get_slot_labels
from bpformat.typing import Codes


class SlotVotes(NamedTuple):
    """The hits of some queries, ordered by query and distance. Each has an index into `codes` and `sums`."""

    query_count: int
    queries: np.ndarray
    distances: np.ndarray
    slots: np.ndarray
    codes: Codes
    sums: np.ndarray
    """float64[slot, width + 1]: the sums of the labels of the slot's rows, then their count."""

    @classmethod
    def from_hits(cls, hits: Hits, labels: Sequence[np.ndarray], width: int) -> "SlotVotes":
        """`labels` and `width` are as in `sum_votes`."""
        results = []
        for (index, slot_rows, _), keys, scope_labels in zip(hits.scopes, hits.keys, labels, strict=True):
            queries, distances, slots = unpack_hit_keys(keys)
            is_distinct = len(hits.state.limits) == 1
            slots, slot_indices = (
                (slots, np.arange(len(slots))) if is_distinct else np.unique(slots, return_inverse=True)
            )
            sums = get_slot_labels(slot_rows, scope_labels, width).sum_slots(slots)
            results.append(
                cls(len(hits.state.limits), queries, distances, slot_indices, index.take_slot_codes(slots), sums)
            )
        return cls.merge(results)

    @classmethod
    def merge(cls, results: Sequence["SlotVotes"]) -> "SlotVotes":
        """Combine the hits of the same queries in disjoint rows."""
        if len(results) == 1:
            return results[0]
        offsets = lengths_to_offsets([len(result.codes) for result in results])
        shifted = (
            result._replace(slots=result.slots + offset)[1:] for result, offset in zip(results, offsets, strict=False)
        )
        queries, distances, slots, codes, sums = map(np.concatenate, zip(*shifted, strict=True))
        order = np.lexsort((distances, queries))
        return cls(results[0].query_count, queries[order], distances[order], slots[order], codes, sums)
