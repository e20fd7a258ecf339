"""Compiled kernels that grow and prune context trees."""

import math

import numpy as np

from bpformat._utils.jit import inline, kernel

# The rows of the scratch matrix, which has one column per code or class.
_NODE_COUNTS = 0  # By class: its rows in the node.
_EQUAL_COUNTS = 1  # By class: its rows with the current parent code.
_PREFIX_COUNTS = 2  # By class: its rows with the parent codes scanned so far.
_SEEN_CLASSES = 3  # A list of the classes that are nonzero in _EQUAL_COUNTS.
_LIST_HEADS = 4  # By parent code: 1 + the first index of its linked list, or 0.
_CODE_COUNTS = 5  # By target code: its rows in the node.
_CODE_CLASSES = 6  # By target code: its class in the node.
_SCRATCH_ROWS = 7

_MAX_FAILED_SPLITS = 2
"""The number of consecutive insignificant splits that a path may have. An interaction such as XOR needs one."""
_MAX_QUANTILES = 16
_MIN_QUANTILE_ROWS = 20.0
_X_LOG_X = np.arange(4096) * np.log(np.arange(4096).clip(1))


@kernel
def build_context_tree(
    records: np.ndarray,
    counts: np.ndarray,
    level: int,
    parent_levels: np.ndarray,
    numeric_code_count: int,
    max_cardinality: int,
    min_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Grow the context tree of `level` in breadth-first order.

    Return each node's tested level, low, high, and benefit: the gain in log-likelihood beyond what chance would give.
    """
    record_count = len(counts)
    record_order, links = _allocate_range(record_count), _allocate_zeros(record_count)
    classes, weights = _allocate_zeros(record_count), _allocate_zeros(record_count)
    max_nodes = 2 * record_count
    tested_levels, low, high = _allocate_zeros(max_nodes), _allocate_zeros(max_nodes), _allocate_zeros(max_nodes)
    starts, stops, failures = _allocate_zeros(max_nodes), _allocate_zeros(max_nodes), _allocate_zeros(max_nodes)
    benefits = np.zeros(max_nodes)
    scratch = np.zeros((_SCRATCH_ROWS, max_cardinality), np.int64)
    scores = np.zeros(max_cardinality)
    stops[0] = record_count
    node, node_count = 0, 1
    while node < node_count:
        node_records = record_order[starts[node] : stops[node]]
        row_count, class_count = _assign_classes(
            records[level], counts, node_records, numeric_code_count, classes, weights, scratch, scores
        )
        best_cost, tested_levels[node] = math.inf, -1
        if row_count >= 2 * min_count and class_count > 1:
            test_count = 0
            for parent_level in parent_levels:
                cost, split_low, split_high, parent_test_count = _find_best_split(
                    records[parent_level],
                    classes,
                    weights,
                    node_records,
                    class_count,
                    scratch,
                    links,
                    min_count,
                    scores,
                )
                test_count += parent_test_count
                if cost < best_cost:
                    best_cost, tested_levels[node], low[node], high[node] = cost, parent_level, split_low, split_high
            if tested_levels[node] >= 0:
                gain = _compute_x_log_x(row_count) - best_cost
                benefits[node] = gain - _estimate_chance_gain(class_count, test_count, numeric_code_count > 0, scratch)
        failure_count = 0 if benefits[node] > 0 else failures[node] + 1
        if failure_count > _MAX_FAILED_SPLITS:
            tested_levels[node] = -1
        if tested_levels[node] >= 0:
            tested_codes = records[tested_levels[node]]
            middle = starts[node] + _partition_records(node_records, tested_codes, low[node], high[node])
            starts[node_count], stops[node_count] = starts[node], middle
            starts[node_count + 1], stops[node_count + 1] = middle, stops[node]
            failures[node_count], failures[node_count + 1] = failure_count, failure_count
            node_count += 2
        node += 1
    return tested_levels[:node_count], low[:node_count], high[:node_count], benefits[:node_count]


@kernel
def prune_context_tree(tested_levels: np.ndarray, benefits: np.ndarray) -> np.ndarray:
    """Turn each subtree without a positive total benefit into a leaf, in place. Return the mask of remaining nodes."""
    child = len(tested_levels)
    for node in range(len(tested_levels) - 1, -1, -1):
        if tested_levels[node] >= 0:
            child -= 2
            benefits[node] = max(benefits[node] + benefits[child] + benefits[child + 1], 0.0)
        else:
            benefits[node] = 0.0
    is_retained = np.zeros(len(tested_levels), np.bool_)
    is_retained[0] = True
    for node in range(len(tested_levels)):
        if tested_levels[node] >= 0:
            is_retained[child] = is_retained[child + 1] = is_retained[node] and benefits[node] > 0
            child += 2
            if benefits[node] == 0:
                tested_levels[node] = -1
    return is_retained


@kernel
def compute_split_costs(
    records: np.ndarray,
    counts: np.ndarray,
    level: int,
    parent_levels: np.ndarray,
    numeric_code_count: int,
    max_cardinality: int,
    min_count: int,
) -> np.ndarray:
    """Return the cost of the best root split on each parent level. A lower cost means a more informative column."""
    node_records, links = _allocate_range(len(counts)), _allocate_zeros(len(counts))
    classes, weights = _allocate_zeros(len(counts)), _allocate_zeros(len(counts))
    scratch = np.zeros((_SCRATCH_ROWS, max_cardinality), np.int64)
    scores = np.zeros(max_cardinality)
    _, class_count = _assign_classes(
        records[level], counts, node_records, numeric_code_count, classes, weights, scratch, scores
    )
    costs = np.empty(len(parent_levels))
    for index in range(len(parent_levels)):
        costs[index] = _find_best_split(
            records[parent_levels[index]],
            classes,
            weights,
            node_records,
            class_count,
            scratch,
            links,
            min_count,
            scores,
        )[0]
    return costs


@kernel
def _assign_classes(
    target: np.ndarray,
    counts: np.ndarray,
    node_records: np.ndarray,
    numeric_code_count: int,
    classes: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    scores: np.ndarray,
) -> tuple[int, int]:
    """Fill `classes` and `weights` by record, and `scores` and the counts by class. Return the row and class counts.

    A class is what a split predicts: one code, or for the first `numeric_code_count` codes a quantile of the node's
    rows. A few quantiles show a shift in a distribution that many sparse bins would hide. The score of a quantile
    is its centered rank, scaled to variance 1/2 so that a shift in the mean score is a gain in log-likelihood.
    """
    row_count, min_code, max_code = 0, target[node_records[0]], target[node_records[0]]
    for record in node_records:
        code = target[record]
        scratch[_CODE_COUNTS, code] += counts[record]
        row_count, min_code, max_code = row_count + counts[record], min(min_code, code), max(max_code, code)
    quantile_count = min(max(int(0.6 * math.sqrt(row_count)), 2), _MAX_QUANTILES)
    frequent_size, other_row_count = row_count / quantile_count, 0
    for code in range(min_code, min(max_code + 1, numeric_code_count)):
        if scratch[_CODE_COUNTS, code] < frequent_size:
            other_row_count += scratch[_CODE_COUNTS, code]
    quantile_size = max(other_row_count / quantile_count, min(frequent_size, _MIN_QUANTILE_ROWS))
    class_count, is_class_complete = 0, True
    for code in range(min_code, max_code + 1):
        code_row_count, scratch[_CODE_COUNTS, code] = scratch[_CODE_COUNTS, code], 0
        if code_row_count:
            is_separate = code >= numeric_code_count or code_row_count >= frequent_size
            if is_class_complete or is_separate:
                scratch[_NODE_COUNTS, class_count] = 0
                class_count += 1
            scratch[_CODE_CLASSES, code] = class_count - 1
            scratch[_NODE_COUNTS, class_count - 1] += code_row_count
            is_class_complete = is_separate or scratch[_NODE_COUNTS, class_count - 1] >= quantile_size
    preceding_row_count = 0
    for index in range(class_count):
        midrank = (preceding_row_count + scratch[_NODE_COUNTS, index] / 2) / row_count
        scores[index] = (midrank - 0.5) * math.sqrt(6) if numeric_code_count else 0.0
        preceding_row_count += scratch[_NODE_COUNTS, index]
    for index in range(len(node_records)):
        classes[index], weights[index] = (
            scratch[_CODE_CLASSES, target[node_records[index]]],
            counts[node_records[index]],
        )
    return row_count, class_count


@inline
def _estimate_chance_gain(class_count: int, test_count: int, has_shift_gain: bool, scratch: np.ndarray) -> float:
    """Estimate the gain of the best of `test_count` tests that are independent of the target.

    Twice the gain of one such test is chi-squared. A class of one row has less than a full degree of freedom.
    The tests overlap, so the coefficients are empirical and below those of the tail bound for independent tests.
    """
    degrees = -1.0
    for index in range(class_count):
        degrees += min(scratch[_NODE_COUNTS, index] / 2, 1.0)
    log_test_count = math.log(test_count)
    selection_gain = (1.2 if has_shift_gain else 0.7) * log_test_count
    return (degrees + math.sqrt(max(degrees, 0.0) * log_test_count)) / 2 + selection_gain


@kernel
def _find_best_split(
    parent: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    node_records: np.ndarray,
    class_count: int,
    scratch: np.ndarray,
    links: np.ndarray,
    min_count: int,
    scores: np.ndarray,
) -> tuple[float, int, int, int]:
    """Return the cost, low and high of the best test `parent == code` or `parent <= code`, and the number of tests.

    The cost is the conditional entropy of the classes times the row count, minus a term that is constant within a node.
    Entropy ignores the order of the classes, so the gain from a shift in their mean score is subtracted.
    Records are grouped in one linked list per parent code, so the running time is proportional to the number of
    records rather than to the product of the two cardinalities.
    """
    row_count, min_code, max_code = 0, parent[node_records[0]], parent[node_records[0]]
    for index in range(len(node_records)):
        code = parent[node_records[index]]
        links[index], scratch[_LIST_HEADS, code] = scratch[_LIST_HEADS, code], index + 1
        row_count, min_code, max_code = row_count + weights[index], min(min_code, code), max(max_code, code)
    best_cost, best_low, best_high, test_count = math.inf, 0, 0, 0
    prefix_row_count, prefix_purity, prefix_score = 0, 0.0, 0.0
    for code in range(min_code, max_code + 1):
        link, scratch[_LIST_HEADS, code] = scratch[_LIST_HEADS, code], 0
        if link == 0 or min_code == max_code:
            continue
        seen_count = 0
        while link:
            record_class = classes[link - 1]
            if scratch[_EQUAL_COUNTS, record_class] == 0:
                scratch[_SEEN_CLASSES, seen_count] = record_class
                seen_count += 1
            scratch[_EQUAL_COUNTS, record_class] += weights[link - 1]
            link = links[link - 1]
        equal_row_count, equal_purity, equal_score = 0, 0.0, 0.0
        for index in range(seen_count):
            seen_class = scratch[_SEEN_CLASSES, index]
            total = scratch[_NODE_COUNTS, seen_class]
            equal_count, prefix_count = scratch[_EQUAL_COUNTS, seen_class], scratch[_PREFIX_COUNTS, seen_class]
            equal_purity += _sum_x_log_x(equal_count, total) - _compute_x_log_x(total)
            prefix_purity += _sum_x_log_x(prefix_count + equal_count, total) - _sum_x_log_x(prefix_count, total)
            scratch[_EQUAL_COUNTS, seen_class], scratch[_PREFIX_COUNTS, seen_class] = 0, prefix_count + equal_count
            equal_row_count += equal_count
            equal_score += equal_count * scores[seen_class]
        prefix_row_count += equal_row_count
        prefix_score += equal_score
        equal_test = equal_row_count, equal_purity, equal_score, code
        for left_count, purity, score, low in (equal_test, (prefix_row_count, prefix_purity, prefix_score, 0)):
            if min_count <= left_count <= row_count - min_count:
                test_count += 1
                shift_gain = score * score * row_count / left_count / (row_count - left_count)
                cost = _sum_x_log_x(left_count, row_count) - purity - shift_gain
                if cost < best_cost:
                    best_cost, best_low, best_high = cost, low, code
    for index in range(class_count):
        scratch[_PREFIX_COUNTS, index] = 0
    return best_cost, best_low, best_high, test_count


@inline
def _partition_records(node_records: np.ndarray, codes: np.ndarray, low: int, high: int) -> int:
    """Move the records whose code is in `[low, high]` to the front, and return their number."""
    left_count = 0
    for index in range(len(node_records)):
        if low <= codes[node_records[index]] <= high:
            node_records[left_count], node_records[index] = node_records[index], node_records[left_count]
            left_count += 1
    return left_count


@inline
def _sum_x_log_x(left_count: int, total: int) -> float:
    """Sum `x * log(x)` over both sides of a split of `total` rows."""
    return _compute_x_log_x(left_count) + _compute_x_log_x(total - left_count)


@inline
def _compute_x_log_x(x: int) -> float:
    return _X_LOG_X[x] if x < len(_X_LOG_X) else x * math.log(x)


@inline
def _allocate_zeros(length: int) -> np.ndarray:
    return np.zeros(length, np.int64)


@inline
def _allocate_range(length: int) -> np.ndarray:
    indices = _allocate_zeros(length)
    for index in range(length):
        indices[index] = index
    return indices
