"""The choice of the order of a generalizing tree's levels."""

import itertools
from collections.abc import Sequence

import numpy as np

from bpformat.probability.domain import ColumnDomain
from bpformat.typing import FloatArray, IntArray

MAX_COMPARED_COLUMNS = 128
"""Comparing columns takes quadratic time, so a wider table is ordered by cardinality alone."""
_MAX_COMPARED_RECORDS = 20_000
_CLASS_COUNT = 16
_DUPLICATE_INFORMATION = 0.6
"""Two columns are near duplicates if their mutual information is this fraction of the larger entropy."""


def select_level_order(
    domains: Sequence[ColumnDomain], records: IntArray, counts: IntArray, source_cardinalities: Sequence[int]
) -> list[int]:
    """Return the column index of each level. `source_cardinalities` counts the distinct values before binning.

    The first column has few values and no parents, so it is the least predictable of those with few values. Each
    further one has the highest mutual information with any earlier one, so a few tests predict it. Near duplicates are
    last: as parents they add little, and dilute the tests.
    """
    remaining: list[int] = np.argsort(source_cardinalities, kind="stable").tolist()
    if len(domains) > MAX_COMPARED_COLUMNS:
        return remaining
    information, entropies = _compute_mutual_information(domains, records, counts)
    redundancy = information / np.maximum.outer(entropies, entropies).clip(1e-9)
    duplicates: list[int] = []
    while (pairs := redundancy[np.ix_(remaining, remaining)]).max() >= _DUPLICATE_INFORMATION:
        duplicates.append(remaining.pop(max(divmod(int(pairs.argmax()), len(pairs)))))
    # A constant column predicts nothing, so it cannot start the chain.
    order = [index for index in remaining if len(domains[index]) == 1]
    remaining = [index for index in remaining if len(domains[index]) > 1]
    if remaining:
        max_cardinality = 2 * source_cardinalities[remaining[0]]
        candidates = [index for index in remaining if source_cardinalities[index] <= max_cardinality]
        order.append(min(candidates, key=lambda index: information[index].max()))
        remaining.remove(order[-1])
    while remaining:
        order.append(remaining.pop(information[np.ix_(order, remaining)].max(axis=0).argmax()))
    return order + duplicates[::-1]


def _compute_mutual_information(
    domains: Sequence[ColumnDomain], records: IntArray, counts: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the mutual information of each pair of columns, with a zero diagonal, and the entropy of each column."""
    stride = -(-len(counts) // _MAX_COMPARED_RECORDS)
    weights = counts[::stride] / counts[::stride].sum()

    def compute_entropy(keys: IntArray) -> float:
        probabilities = np.bincount(keys, weights)
        probabilities = probabilities[probabilities > 0]
        return float(-(probabilities * np.log(probabilities)).sum())

    classes = [_group_codes(domain, codes[::stride], weights) for domain, codes in zip(domains, records, strict=True)]
    entropies = np.array(list(map(compute_entropy, classes)))
    information = np.zeros((len(domains), len(domains)))
    for first, second in itertools.combinations(range(len(domains)), 2):
        joint_entropy = compute_entropy(classes[first] * _CLASS_COUNT + classes[second])
        information[first, second] = information[second, first] = entropies[first] + entropies[second] - joint_entropy
    # Rounding keeps the last bits of a logarithm, which vary between platforms, from breaking ties.
    return information.round(9), entropies.round(9)


def _group_codes(domain: ColumnDomain, codes: IntArray, weights: FloatArray) -> IntArray:
    """Map codes to at most `_CLASS_COUNT` classes: quantiles of numbers, or else the most frequent values."""
    frequencies = np.bincount(codes, weights, len(domain))
    if domain.numeric_code_count > _CLASS_COUNT:
        classes = ((np.cumsum(frequencies) - frequencies / 2) * _CLASS_COUNT).astype(np.intp)
    else:
        classes = np.argsort(np.argsort(-frequencies, kind="stable"))
    return classes.clip(max=_CLASS_COUNT - 1)[codes]
