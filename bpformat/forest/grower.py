"""The tree grower that every kind of forest uses. The kinds differ only in their targets, weights and options."""

from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import allocate_aligned
from bpformat._utils.jit import bare_kernel, inline
from bpformat.forest import histogram
from bpformat.forest.histogram import BLOCK_LANES, COUNT, FIRST_OUTPUT, MISSING_RANK, WEIGHT, Node, Split, Workspace
from bpformat.forest.ranks import NO_RANK, NODE_DTYPE, ColumnKind, RankMatrix, RankTree
from bpformat.forest.targets import Targets

_MAX_CLASS_LANES = 256  # Beyond this many classes in one node, several share a lane.
_MIN_WEIGHT = 1e-30  # A weight must not underflow to zero, which marks an absent category.
_CATEGORY_KEYS = 64
_CATEGORY_PRIOR_ROWS = 10
_CATEGORY_PENALTY = 0.5
"""The gain, in units of the targets' variance, that each category gives a set test by chance."""


class GrowthOptions(NamedTuple):
    """The hyperparameters of one tree."""

    depth: int
    candidate_count: int
    """The number of random columns that each split compares."""
    min_leaf: int = 1
    l2_penalty: float = 0.0
    min_gain: float = -np.inf
    """The default also accepts a split without gain, which may enable a later one."""
    has_random_thresholds: bool = False


class _Grower(NamedTuple):
    """The inputs, outputs and scratch arrays of `_grow_tree`."""

    ranks: np.ndarray
    column_kinds: np.ndarray
    outputs: np.ndarray
    classes: np.ndarray
    weights: np.ndarray
    nodes: np.ndarray
    members: np.ndarray
    rows: np.ndarray
    """Partitioned so that each node's rows are the range from its `start` to its `stop`."""
    rng_state: np.ndarray
    columns: np.ndarray
    keys: np.ndarray
    """int32[2, position]: of the best column so far, and of the candidate."""
    lane_by_class: np.ndarray
    """Zero between uses."""
    category_sums: np.ndarray
    """float64[rank, lane]. Zero between uses."""
    present_ranks: np.ndarray


def grow_tree(
    matrix: RankMatrix, targets: Targets, weights: np.ndarray, options: GrowthOptions, rng: np.random.Generator
) -> RankTree:
    """Fit a tree to the rows whose weight is not zero."""
    rows = np.flatnonzero(weights).astype(np.uint32)
    row_count, dense_lanes = len(rows), _round_to_blocks(FIRST_OUTPUT + targets.outputs.shape[1])
    lane_count = _round_to_blocks(FIRST_OUTPUT + min(targets.class_count, _MAX_CLASS_LANES)) + dense_lanes - BLOCK_LANES
    workspace = Workspace(
        statistics=allocate_aligned((row_count, dense_lanes), np.float32),
        class_lanes=np.empty(row_count if targets.class_count else 0, np.uint32),
        slots=np.empty(row_count, np.uint32),
        histogram=allocate_aligned((histogram.SLOT_COUNT, lane_count), np.float64),
        sums=np.zeros((3, lane_count)),
    )
    workspace.statistics[:], workspace.histogram[:] = 0, 0
    category_count = matrix.max_category_rank + 1
    grower = _Grower(
        ranks=matrix.ranks,
        column_kinds=matrix.column_kinds,
        outputs=targets.outputs,
        classes=targets.classes,
        weights=np.maximum(weights, _MIN_WEIGHT, dtype=np.float32),
        nodes=np.empty(2 * min(1 << options.depth, max(1, row_count)), NODE_DTYPE),
        members=np.empty(row_count * options.depth if matrix.max_category_rank else 0, np.int32),
        rows=rows,
        rng_state=rng.integers(1 << 63, size=1, dtype=np.uint64),
        columns=np.arange(len(matrix.ranks)),
        keys=np.empty((2, row_count), np.int32),
        lane_by_class=np.zeros(targets.class_count, np.uint32),
        category_sums=np.zeros((category_count, BLOCK_LANES)),
        present_ranks=np.empty(category_count, np.uint32),
    )
    node_count, member_count = _grow_tree(grower, workspace, options)
    return RankTree(grower.nodes[:node_count].copy(), grower.members[:member_count].copy())


def _round_to_blocks(lane_count: int) -> int:
    return -(-lane_count // BLOCK_LANES) * BLOCK_LANES


@bare_kernel
def _grow_tree(grower: _Grower, workspace: Workspace, options: GrowthOptions) -> tuple[int, int]:
    """Build the nodes in preorder, which keeps a subtree's rows in the cache. Return the node and member counts."""
    nodes, node_count, member_count = grower.nodes, 0, 0
    parent, start, stop = -1, 0, len(grower.rows)
    while True:
        record = nodes[node_count]
        record.parent, record.start, record.stop, record.column = parent, start, stop, -1
        record.level = nodes[parent].level + 1 if node_count else 0
        record.right = record.missing_right = record.member_count = 0
        record.max_left_rank, record.min_right_rank = MISSING_RANK, NO_RANK
        node_count += 1
        rows = grower.rows[start:stop]
        if record.level < options.depth and len(rows) >= 2 * options.min_leaf and not _is_pure(grower, rows):
            node = Node(len(rows), _load_statistics(grower, workspace, rows), options.min_leaf, options.l2_penalty)
            column, keys, split = _choose_split(grower, workspace, options, node, rows)
            if column >= 0:
                record.column = column
                parent, stop = node_count - 1, start + _partition_rows(grower, workspace, record, rows, keys, split)
                if grower.column_kinds[column] != ColumnKind.ORDERED:
                    member_count = _list_members(grower, record, stop, member_count)
                continue
        # The next node is the right child of the nearest ancestor that has none yet.
        while parent >= 0 and nodes[parent].right:
            parent = nodes[parent].parent
        if parent < 0:
            return node_count, member_count
        nodes[parent].right, start, stop = node_count, stop, nodes[parent].stop


@inline
def _draw_integer(grower: _Grower, stop: int) -> int:
    grower.rng_state[0] = grower.rng_state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return int(np.int64(grower.rng_state[0] >> np.uint64(33))) * stop >> 31


@inline
def _is_pure(grower: _Grower, rows: np.ndarray) -> bool:
    for row in rows:
        if len(grower.classes) and grower.classes[row] != grower.classes[rows[0]]:
            return False
        for output in range(grower.outputs.shape[1]):
            if grower.outputs[row, output] != grower.outputs[rows[0], output]:
                return False
    return True


@inline
def _load_statistics(grower: _Grower, workspace: Workspace, rows: np.ndarray) -> int:
    """Fill the workspace, and return the lane count. Only the classes that the node has get a lane."""
    statistics, class_count = workspace.statistics, 0
    for position in range(len(rows)):
        statistics[position, COUNT], statistics[position, WEIGHT] = 1, grower.weights[rows[position]]
    for output in range(grower.outputs.shape[1]):
        for position in range(len(rows)):
            weighted_output = statistics[position, WEIGHT] * grower.outputs[rows[position], output]
            statistics[position, FIRST_OUTPUT + output] = weighted_output
    for position in range(len(rows) if len(grower.classes) else 0):
        class_index = grower.classes[rows[position]]
        if not grower.lane_by_class[class_index]:
            grower.lane_by_class[class_index] = FIRST_OUTPUT + class_count % _MAX_CLASS_LANES
            class_count += 1
        workspace.class_lanes[position] = grower.lane_by_class[class_index]
    for position in range(len(rows) if len(grower.classes) else 0):
        grower.lane_by_class[grower.classes[rows[position]]] = 0
    return FIRST_OUTPUT + grower.outputs.shape[1] + min(class_count, _MAX_CLASS_LANES)


@inline
def _choose_split(
    grower: _Grower, workspace: Workspace, options: GrowthOptions, node: Node, rows: np.ndarray
) -> tuple[int, np.ndarray, Split]:
    """Return the best column, or -1, with its keys and split."""
    columns, keys, best_keys = grower.columns, grower.keys[0], grower.keys[1]
    best_column, best = -1, Split(histogram.sum_rows(workspace, node) + options.min_gain, 0, False, 0)
    best_score, has_candidate = best.score, False
    for candidate in range(len(columns)):
        # As in scikit-learn, constant columns count as candidates, but the search continues until one is not.
        if candidate >= options.candidate_count and has_candidate:
            break
        other = candidate + _draw_integer(grower, len(columns) - candidate)
        columns[candidate], columns[other] = columns[other], columns[candidate]
        penalty = _load_keys(grower, workspace, node, columns[candidate], rows, keys)
        min_key, max_key, has_missing = _find_key_range(keys, len(rows))
        if max_key == MISSING_RANK or (min_key == max_key and not has_missing):
            continue
        has_candidate = True
        if options.has_random_thresholds:
            # An empty range leaves only the bins below and above it.
            min_key, key_count, shift = min_key + 1 + _draw_integer(grower, max_key - min_key + has_missing), 0, 0
        else:
            key_count = max_key - min_key + 1
            shift = histogram.choose_shift(node, key_count)
        split = histogram.find_split(workspace, node, keys, min_key, key_count, shift)
        if split.score - penalty > best_score:
            best_column, best, best_score, keys, best_keys = (
                columns[candidate],
                split,
                split.score - penalty,
                best_keys,
                keys,
            )
    # Finer bins around the best boundary give an exact threshold, however many distinct values the column has.
    while best.shift and best.max_left_key < NO_RANK:
        first_key, key_count = best.max_left_key + 1 - (1 << best.shift), 2 << best.shift
        shift = histogram.choose_shift(node, key_count)
        refined = histogram.find_split(workspace, node, best_keys, first_key, key_count, shift)
        if refined.score == -np.inf:  # Rounding can cancel a very small weight.
            break
        best = refined
    return best_column, best_keys, best


@inline
def _load_keys(
    grower: _Grower, workspace: Workspace, node: Node, column: int, rows: np.ndarray, keys: np.ndarray
) -> float:
    """Store the keys by which a threshold splits the rows, and return the penalty for the column's score."""
    ranks = grower.ranks[column]
    for position in range(len(rows)):
        keys[position] = ranks[rows[position]]
    if grower.column_kinds[column] == ColumnKind.ONE_HOT:
        selected_rank = keys[_draw_integer(grower, len(rows))]
        for position in range(len(rows)):
            keys[position] = 2 if keys[position] == selected_rank else 1
    elif grower.column_kinds[column] == ColumnKind.CATEGORICAL:
        lane = FIRST_OUTPUT + _draw_integer(grower, grower.outputs.shape[1])
        return _order_categories(grower, workspace, node, lane, keys)
    return 0.0


@inline
def _order_categories(grower: _Grower, workspace: Workspace, node: Node, lane: int, keys: np.ndarray) -> float:
    """Replace each category by a key that increases with its mean target, so that a threshold selects the best set."""
    sums, statistics, present_ranks = grower.category_sums, workspace.statistics, grower.present_ranks
    total_weight = histogram.get_total(workspace, WEIGHT)
    mean, prior_weight = histogram.get_total(workspace, lane) / total_weight, total_weight / node.row_count
    category_count, square_sum = 0, 0.0
    for position in range(node.row_count):
        rank, weight = np.uint32(keys[position]), statistics[position, WEIGHT]
        if not sums[rank, WEIGHT]:
            present_ranks[category_count], category_count = rank, category_count + 1
        deviation = statistics[position, lane] - mean * weight
        sums[rank, WEIGHT] += weight
        sums[rank, FIRST_OUTPUT] += deviation
        square_sum += deviation**2
    max_magnitude = 1e-300
    for rank in present_ranks[:category_count]:
        sums[rank, FIRST_OUTPUT] /= sums[rank, WEIGHT] + _CATEGORY_PRIOR_ROWS * prior_weight
        max_magnitude = max(max_magnitude, abs(sums[rank, FIRST_OUTPUT]))
    for rank in present_ranks[:category_count]:
        key = 1 + (1 + sums[rank, FIRST_OUTPUT] / max_magnitude) * (_CATEGORY_KEYS - 1) / 2
        sums[rank, COUNT] = MISSING_RANK if rank == MISSING_RANK else key
    for position in range(node.row_count):
        keys[position] = sums[np.uint32(keys[position]), COUNT]
    for rank in present_ranks[:category_count]:
        sums[rank, WEIGHT] = sums[rank, FIRST_OUTPUT] = 0
    return _CATEGORY_PENALTY * max(0, category_count - 3) * square_sum / total_weight


@inline
def _find_key_range(keys: np.ndarray, row_count: int) -> tuple[int, int, bool]:
    """Return the minimum and maximum key other than `MISSING_RANK`, and whether that occurs."""
    min_key, max_key, min_offset = np.int32(NO_RANK), np.int32(0), np.uint32(NO_RANK)
    for position in range(row_count):
        min_key, max_key = min(min_key, keys[position]), max(max_key, keys[position])
        min_offset = min(min_offset, np.uint32(keys[position] - 1))  # `MISSING_RANK` wraps around.
    return int(np.int64(min_offset)) + 1, int(np.int64(max_key)), min_key == MISSING_RANK


@inline
def _partition_rows(
    grower: _Grower, workspace: Workspace, record: np.record, rows: np.ndarray, keys: np.ndarray, split: Split
) -> int:
    """Move the rows that go left to the front, store the split in `record`, and return their count."""
    sides, right_count = workspace.slots, 0
    max_left_rank, min_right_rank, threshold = (
        np.int32(0),
        np.int32(NO_RANK),
        np.int32(min(split.max_left_key, NO_RANK)),
    )
    for position in range(len(rows)):
        key = keys[position]
        sides[position] = (key > threshold) | ((key == MISSING_RANK) & split.missing_right)
        right_count += sides[position]
        max_left_rank = max(max_left_rank, key if key <= threshold else np.int32(0))
        min_right_rank = min(min_right_rank, key if key > threshold else np.int32(NO_RANK))
    # A set lists the smaller side, so that an unseen category follows the majority.
    is_set = grower.column_kinds[record.column] != ColumnKind.ORDERED
    is_swapped = grower.column_kinds[record.column] == ColumnKind.CATEGORICAL and 2 * right_count > len(rows)
    record.missing_right = split.missing_right != is_swapped
    if not is_set:
        record.max_left_rank, record.min_right_rank = max_left_rank, min_right_rank
    left_count = 0
    for position in range(len(rows)):  # `keys` is free now, and buffers the rows that go right.
        rows[np.uint32(left_count)] = keys[np.uint32(position - left_count)] = rows[position]
        left_count += (sides[position] != 0) == is_swapped
    for position in range(len(rows) - left_count):
        rows[np.uint32(left_count + position)] = keys[position]
    return left_count


@inline
def _list_members(grower: _Grower, record: np.record, right_start: int, member_count: int) -> int:
    """Append the distinct ranks of the rows that go right to `members`, and return its new length."""
    first_member, ranks = member_count, grower.ranks[record.column]
    for row in grower.rows[right_start : record.stop]:
        if ranks[row] != MISSING_RANK and not grower.category_sums[ranks[row], WEIGHT]:
            grower.category_sums[ranks[row], WEIGHT], grower.members[member_count] = 1, ranks[row]
            member_count += 1
    for rank in grower.members[first_member:member_count]:
        grower.category_sums[rank, WEIGHT] = 0
    record.member_count = member_count - first_member
    return member_count
