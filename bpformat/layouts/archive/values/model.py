"""Coding of a column's indices, row by row (`spec/values.md`, sections 3 and 4)."""

import numpy as np

from bpformat._utils.intrinsics import get_bit_length
from bpformat._utils.jit import bare_kernel, inline
from bpformat.layouts.archive.coder import (
    ArithmeticCoder,
    Contexts,
    combine_keys,
    create_tables,
    hash_key,
    multiply_add,
    narrow_interval,
)
from bpformat.layouts.archive.values.column import Column, Storage
from bpformat.layouts.archive.values.logarithm import compute_exp, compute_log
from bpformat.layouts.archive.values.mixer import INITIAL_GAIN, INITIAL_RATE, code_mixed_bit, load_lanes, store_lanes
from bpformat.layouts.archive.values.plan import (
    FILLED_INDEX,
    INDEX,
    LANE_COUNT,
    LOG,
    NUMBER,
    RECALL_LANE,
    VIEW_COUNT,
    Sources,
)

# Levels below 64 are the bits of an index. The flags that precede them have the next three.
_SPECIAL_LEVEL, _MODE_LEVEL, _MATCH_LEVEL = 66, 65, 64
_KEY_MULTIPLIER = 0x2C9277B5
# Rotating each table changes no coded bit, but keeps equal contexts of different lanes out of one cache set.
_LANE_ROTATIONS = np.arange(LANE_COUNT, dtype=np.int32) * 112 << 14


def code_indices(coder: ArithmeticCoder, column: Column, plan: np.void, sources: Sources) -> None:
    """Code `column.indices`, which are filled in place when decoding."""
    row_count = len(column.indices)
    # The first rows of `cells` are the views of the column itself, which the kernel fills.
    cell_rows = {(0, view): view for view in range(VIEW_COUNT)}
    contexts, terms = plan["contexts"].copy(), plan["terms"].copy()
    for context in contexts:
        context[0] = cell_rows.setdefault((context[0], INDEX), len(cell_rows))
    for term in terms.reshape(-1, 4):
        term[0] = cell_rows.setdefault((term[0], term[2]), len(cell_rows))
    cells = np.zeros((len(cell_rows), row_count), np.int64)
    for (source, view), cell_row in list(cell_rows.items())[VIEW_COUNT:]:
        cells[cell_row] = sources.compute_cells(source, view)
    # Terms are hashed with 32-bit multipliers, so that one vector operation adds a term to every lane.
    multipliers = np.cumprod(np.full(len(contexts), _KEY_MULTIPLIER, np.int32), dtype=np.int32)
    multipliers = (contexts[:, 3:] >> np.arange(LANE_COUNT) & 1).astype(np.int32) * multipliers[:, None]
    is_used = multipliers.any(axis=1)
    settings = (column.count, column.special_count, column.base, column.fill_index, column.storage == Storage.GRID)
    table_bits = int(plan["table_bits"])
    coder.run_kernel(
        _code_rows,
        row_count,
        max(column.count, column.special_count).bit_length() + 3,
        column.indices,
        tuple(map(int, (*settings, plan["is_numeric"], plan["mode"] - 1, plan["match"] - 1))),
        column.dictionary,
        cells,
        contexts[is_used],
        np.vstack([multipliers[is_used], _LANE_ROTATIONS, _LANE_ROTATIONS]),
        contexts[contexts[:, 3] >> RECALL_LANE > 0],
        plan["outputs"].copy(),
        terms,
        create_tables(table_bits, INITIAL_RATE),
        np.full((_SPECIAL_LEVEL + 1, LANE_COUNT), INITIAL_GAIN, np.int32),
        np.zeros((1 << table_bits if plan["is_numeric"] else 0, 2), np.int64),
        np.zeros(4, np.int64),
    )


@bare_kernel
def _code_rows(
    state: np.ndarray,
    data: np.ndarray,
    start: int,
    stop: int,
    indices: np.ndarray,
    settings: tuple[int, ...],
    dictionary: np.ndarray,
    cells: np.ndarray,
    contexts: np.ndarray,
    multipliers: np.ndarray,
    recall_terms: np.ndarray,
    outputs: np.ndarray,
    terms: np.ndarray,
    tables: np.ndarray,
    gain_sets: np.ndarray,
    recall_table: np.ndarray,
    loop_state: np.ndarray,
) -> None:
    """Code `indices[start:stop]`. Predictions and their scales are in eighths of an index."""
    count, special_count, base, fill_index, is_grid, is_numeric, mode, match = settings
    scale0, scale1, history, previous = loop_state[0], loop_state[1], loop_state[2], loop_state[3]
    flag_count = 3 if special_count else 2 if mode >= 0 else 1 if match >= 0 else 0
    first_level = _MATCH_LEVEL + flag_count if flag_count else get_bit_length(count - 1)
    for row in range(start, stop):
        k0, k1, k2, k3, k4, k5, k6, k7 = _compute_keys(cells, contexts, multipliers, row)
        prediction0 = prediction1 = recalled = recall_state = recall_key = slot = size0 = size1 = raw_bits = 0
        if is_numeric:
            for predictor in range(2):
                prediction0 = prediction1
                prediction1 = _predict(cells, outputs, terms, predictor, row, dictionary, base, count)
            for term in range(len(recall_terms)):
                recall_key = combine_keys(recall_key, _get_context_cell(cells, recall_terms, term, row))
            slot = hash_key(recall_key) & (len(recall_table) - 1)
            is_known = recall_table[slot, 0] == recall_key
            recalled = recall_table[slot, 1] if is_known else previous
            recall_state = 2 * (history & 3) + is_known
            size0, size1 = _quantize(scale0 + 2), _quantize(scale1 + 2)
            raw_bits = get_bit_length(min(scale0, scale1) >> 6) if is_grid else 0
        candidate = ((prediction1 if match else prediction0) + 4) >> 3 if 0 <= match < 2 else recalled

        # The flags, then the bits of the magnitude. They share one call, so that the mixer is compiled once.
        value, index, is_special = indices[row], 0, 0
        maximum = count - 1
        level = first_level
        while level > 0:
            level -= 1
            if level >= _MATCH_LEVEL:
                if level == _SPECIAL_LEVEL:
                    is_coded, bit = special_count > 0 and count > 0, value < 0
                    is_special = int(count == 0)
                elif level == _MODE_LEVEL:
                    is_coded, bit = mode >= 0, value == mode
                else:
                    is_coded, bit = match >= 0 and candidate != mode, value == candidate
                node = 63 - level
                offset0 = offset1 = offset2 = offset3 = node
                if is_numeric:
                    target = mode if level == _MODE_LEVEL else candidate
                    offset0 = node - 4 * (64 * size0 + get_bit_length(abs(prediction0 - 8 * target)))
                    offset1 = node - 4 * (64 * size1 + get_bit_length(abs(prediction1 - 8 * target)))
                    offset2 = node - 4 * (4 * history + 2 * (recall_state & 1) + (recalled == target))
            else:
                middle = index + (1 << level)
                is_coded, bit = middle <= maximum, (value >> level) & 1 != 0
                node = (index + (1 << get_bit_length(maximum))) >> (level + 1)
                offset0 = offset1 = offset2 = offset3 = node
                if is_special:
                    offset0 = offset1 = offset2 = offset3 = node = -3 - node
                elif level < raw_bits:
                    if is_coded:
                        index += narrow_interval(state, data, 32768, np.int64(bit)) << level
                    continue
                elif is_numeric:
                    distance0 = prediction0 - 8 * middle + 4
                    offset0 = _compute_relative_offset(distance0, size0, level)
                    offset1 = _compute_relative_offset(prediction1 - 8 * middle + 4, size1, level)
                    offset2 = 8 * _compute_level_offset(8 * (recalled - middle) + 4, level) + recall_state
                    offset3 = _compute_level_offset(distance0, level)
            is_set = 0
            if is_coded:
                relative_lanes = (k0 + offset0, k1 + offset1, k2 + offset2, k3 + offset3)
                lanes = relative_lanes + (k4 + node, k5 + node, k6 + node, k7 + node)  # noqa: RUF005
                is_set = code_mixed_bit(state, data, tables, lanes, gain_sets, level, np.int64(bit))
            if level < _MATCH_LEVEL:
                index += is_set << level
            elif level == _SPECIAL_LEVEL and (is_set or is_special):
                is_special, value, maximum = 1, ~value, special_count - 1
                level = get_bit_length(maximum)
            elif is_set:
                index, level = (mode if level == _MODE_LEVEL else candidate), 0
            elif level == _MATCH_LEVEL or (level == _MODE_LEVEL and match < 0):
                level = get_bit_length(maximum)
        index = ~index if is_special else index

        indices[row] = cells[INDEX, row] = index
        if is_numeric:
            filled = fill_index if is_special else index
            number = dictionary[filled] if len(dictionary) else multiply_add(base, 1, filled)
            cells[FILLED_INDEX, row], cells[NUMBER, row], cells[LOG, row] = filled, number, compute_log(number)
            if not is_special:
                if index != mode and (match < 0 or index != candidate):
                    scale0 += (min(abs(8 * index - prediction0), 4 * scale0 + 32) - scale0 + 8) >> 4
                    scale1 += (min(abs(8 * index - prediction1), 4 * scale1 + 32) - scale1 + 2) >> 2
                history = (2 * history + (index == candidate)) & 255
                recall_table[slot, 0], recall_table[slot, 1], previous = recall_key, index, index
    loop_state[0], loop_state[1], loop_state[2], loop_state[3] = scale0, scale1, history, previous


@inline
def _get_cell(cells: np.ndarray, cell_row: int, row: int) -> int:
    return cells[np.uint64(cell_row), np.uint64(row)] if 0 <= row < cells.shape[1] else 0


@inline
def _get_context_cell(cells: np.ndarray, contexts: np.ndarray, term: int, row: int) -> int:
    return _get_cell(cells, contexts[term, 0], row - contexts[term, 1]) >> (contexts[term, 2] & 63)


@inline
def _compute_keys(cells: np.ndarray, contexts: np.ndarray, multipliers: np.ndarray, row: int) -> Contexts:
    """Return the hashed key of each lane. `multipliers` ends with the initial keys and a scratch row."""
    keys, scratch = load_lanes(multipliers, len(contexts)), len(contexts) + 1
    for term in range(len(contexts)):
        keys = keys + load_lanes(multipliers, term) * _get_context_cell(cells, contexts, term, row)
    store_lanes(multipliers, scratch, keys >> 14)
    k = multipliers[scratch]
    return k[0], k[1], k[2], k[3], k[4], k[5], k[6], k[7]


@inline
def _predict(
    cells: np.ndarray,
    outputs: np.ndarray,
    terms: np.ndarray,
    predictor: int,
    row: int,
    dictionary: np.ndarray,
    base: int,
    count: int,
) -> int:
    """Evaluate a linear predictor, and convert the result to eighths of an index."""
    view, total = outputs[predictor, 0], outputs[predictor, 2]
    for term in range(terms.shape[1]):
        coefficient = terms[predictor, term, 3]
        if coefficient:
            cell = _get_cell(cells, terms[predictor, term, 0], row - terms[predictor, term, 1])
            total = multiply_add(cell, coefficient, total)
    total >>= outputs[predictor, 1]
    if view == LOG:
        total = compute_exp(total)
    if view >= NUMBER:
        total = _interpolate(dictionary, total) if len(dictionary) else multiply_add(base, -8, total)
    return min(max(total, 0), 8 * (count - 1))


@inline
def _interpolate(dictionary: np.ndarray, eighths: int) -> int:
    """Return the position of the number `eighths / 8` in the increasing `dictionary`, in eighths of an index."""
    index, length = 0, len(dictionary)
    while length > 1:
        half = length >> 1
        index += half * (dictionary[np.uint64(index + half)] <= eighths >> 3)
        length -= half
    if index + 1 == len(dictionary) or dictionary[index] > eighths >> 3:
        return 8 * index
    excess = multiply_add(dictionary[index], -8, eighths)
    gap = multiply_add(dictionary[index], -1, dictionary[index + 1])
    return 8 * index + np.int64(np.uint64(excess) // np.uint64(gap))  # type: ignore[return-value]


@inline
def _quantize(magnitude: int) -> int:
    """Return a logarithm of `magnitude` in half octaves."""
    length = get_bit_length(magnitude)
    return 2 * length + (2 * magnitude >> max(length - 1, 0) & 1)


@inline
def _compute_relative_offset(distance: int, size: int, level: int) -> int:
    """Describe a step by its distance from a prediction and its width, both relative to the prediction's scale."""
    width = min(max(level + 7 - (size >> 1), 0), 7)
    return 64 * width + 2 * min(max(_quantize(abs(distance)) - size + 6, 0), 23) + (distance < 0)


@inline
def _compute_level_offset(distance: int, level: int) -> int:
    """Describe a step by its level, and by its distance from a prediction relative to its width."""
    return 32 * level + 2 * min(max(get_bit_length(abs(distance)) - level + 4, 0), 15) + (distance < 0)
