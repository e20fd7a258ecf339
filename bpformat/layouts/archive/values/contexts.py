"""Greedy selection of the cells that a column's model is conditioned on. Only the encoder does this."""

import numpy as np

from bpformat._utils.jit import bare_kernel
from bpformat.layouts.archive.coder import combine_keys, hash_key

_SHORTLIST_SIZE = 10


def select_chains(
    candidates: list[np.ndarray], targets: np.ndarray, max_lengths: tuple[int, ...], row_count: int
) -> list[list[int]]:
    """Return disjoint lists of indices of `candidates` that jointly predict `targets`, each in order of selection.

    All arrays are samples of `row_count` rows.
    """
    _, inverse, counts = np.unique(targets, return_inverse=True, return_counts=True)
    marginals, root_keys = (counts[inverse] - 0.9) / len(targets), np.zeros(len(targets), np.int64)
    # A context that barely pays on the sample does pay on all rows.
    tolerance = 0.01 * np.log(row_count / len(targets))
    scratch, unused = np.empty((2, 2 << len(targets).bit_length()), np.uint16), np.empty(len(targets))

    def measure_costs(shortlist: list[int], keys: np.ndarray, priors: np.ndarray) -> list[float]:
        return [_measure_cost(keys, candidates[index], targets, priors, scratch, unused) for index in shortlist]

    ranking = np.argsort(measure_costs(list(range(len(candidates))), root_keys, marginals), kind="stable").tolist()
    chains: list[list[int]] = []
    for max_length in max_lengths:
        chain: list[int] = []
        keys, priors, cost, shortlist = root_keys, marginals, -np.log(marginals).sum(), ranking[:1]
        while shortlist and len(chain) < max_length:
            costs = measure_costs(shortlist, keys, priors)
            shortlist = [shortlist[index] for index in np.argsort(costs, kind="stable")]
            if min(costs) > cost * (1 + tolerance) - 4:
                break
            chain.append(best := shortlist.pop(0))
            ranking.remove(best)
            posteriors = np.empty(len(targets))
            cost = _measure_cost(keys, candidates[best], targets, priors, scratch, posteriors)
            keys, priors = (keys + candidates[best]) * 0x1E3779B97F4A7C15, posteriors
            is_exhaustive = not chains and len(chain) < 2
            shortlist = list(ranking) if is_exhaustive else (shortlist or ranking)[:_SHORTLIST_SIZE]
        chains.append(chain)
    return chains


def select_recall_key(candidates: list[np.ndarray], targets: np.ndarray) -> tuple[list[int], float]:
    """Return the `candidates` whose last joint occurrence most often has the same target, and that hit rate."""
    chosen: list[int] = []
    keys, scratch = np.zeros(len(targets), np.int64), np.empty((1 << len(targets).bit_length(), 2), np.int64)
    hit_count = _count_hits(keys, keys, targets, scratch)
    while candidates and len(chosen) < 2:
        hit_counts = [_count_hits(keys, candidate, targets, scratch) for candidate in candidates]
        if max(hit_counts) <= hit_count + len(targets) // 200:
            break
        hit_count = max(hit_counts)
        chosen.append(hit_counts.index(hit_count))
        keys = candidates[chosen[0]]
    return chosen, hit_count / len(targets)


@bare_kernel
def _measure_cost(
    keys: np.ndarray,
    candidate: np.ndarray,
    targets: np.ndarray,
    priors: np.ndarray,
    counts: np.ndarray,
    posteriors: np.ndarray,
) -> float:
    """Return the nats that adaptive counts keyed by `keys` and `candidate` need, when they back off to `priors`."""
    counts[:] = 0
    mask = np.uint64(counts.shape[1] - 1)
    cost, product = 0.0, 1.0
    for row in range(len(targets)):
        context = hash_key(combine_keys(keys[row], candidate[row]))
        context_slot, pair_slot = np.uint64(context) & mask, np.uint64(context + targets[row]) & mask
        total = counts[0, context_slot]
        posteriors[row] = (min(counts[1, pair_slot], total) + 12 * priors[row]) / (total + 12)
        counts[0, context_slot] += 1
        counts[1, pair_slot] += 1
        product *= posteriors[row]
        if product < 1e-200:
            cost, product = cost - np.log(product), 1.0
    return cost - np.log(product)


@bare_kernel
def _count_hits(keys: np.ndarray, candidate: np.ndarray, targets: np.ndarray, table: np.ndarray) -> int:
    table[:] = 0
    hit_count = previous = 0
    for row in range(len(targets)):
        key = combine_keys(keys[row], candidate[row])
        slot = hash_key(key) & (len(table) - 1)
        hit_count += targets[row] == (table[slot, 1] if table[slot, 0] == key else previous)
        table[slot, 0] = key
        table[slot, 1] = previous = targets[row]
    return hit_count
