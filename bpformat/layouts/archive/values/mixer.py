"""Coding of one bit from eight contexts (`spec/values.md`, section 4).

Unlike the model of `coder.code_bit`, each context has a learned gain. It silences a context that carries no
information, and amplifies one that is nearly deterministic but rarely seen.
"""

import numpy as np

from bpformat._utils.intrinsics import (
    clip_lanes,
    create_row_accessors,
    gather_lanes,
    scatter_lanes,
    sum_lanes,
)
from bpformat._utils.jit import inline
from bpformat.layouts.archive.coder import LOGISTIC_TABLE, MAX_LOGIT, Contexts, narrow_interval
from bpformat.layouts.archive.values.plan import LANE_COUNT

load_lanes, store_lanes = create_row_accessors(LANE_COUNT)
_MIN_ERROR = 16  # Skipping the update after a smaller error makes predictable bits cheaper to code.
INITIAL_RATE = 4095
INITIAL_GAIN = 3 << 14


@inline
def code_mixed_bit(
    state: np.ndarray,
    data: np.ndarray,
    tables: np.ndarray,
    contexts: Contexts,
    gain_sets: np.ndarray,
    gain_set: int,
    bit: int,
) -> int:
    """Code a bit whose logit is the sum of one weight per context times its gain, and update both."""
    entries, gains = gather_lanes(tables, contexts), load_lanes(gain_sets, gain_set)
    inputs, rates = entries >> 18, entries & 4095
    logit = min(max(sum_lanes(inputs * (gains >> 8)) >> 10, -MAX_LOGIT), MAX_LOGIT)
    probability = np.int64(LOGISTIC_TABLE[np.uint64(logit + MAX_LOGIT)])
    bit = narrow_interval(state, data, probability, bit)
    error, variance = (bit << 16) - probability, (probability * (65536 - probability)) >> 16
    if abs(error) < _MIN_ERROR:
        return bit
    weights = clip_lanes((entries >> 12) + ((rates * error + (1 << 13)) >> 14), (1 << 19) - 1)
    rates = rates - ((((rates * rates) >> 8) * variance + (1 << 22)) >> 23)
    scatter_lanes(tables, contexts, (weights << 12) + rates)
    store_lanes(gain_sets, gain_set, clip_lanes(gains + ((inputs * error + (1 << 13)) >> 14), 1 << 20))
    return bit
