"""The context tree of one column: a binary tree of tests on earlier columns, with value counts in its leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.typing import FloatArray, IntArray

MAX_PARENTS = 32
"""The maximum number of earlier columns that a context tree tests. The most informative ones are selected."""


@dataclass(frozen=True, eq=False)
class ContextTree:
    """A decision tree in breadth-first order: the children of split `i` are nodes `2i + 1` and `2i + 2`.

    A row goes to the first child if its code in the tested column is in `[low, high]`. Each leaf is a context and has
    one entry, a code with its count, for each value that occurs in it. All arrays are int64.
    """

    tested_levels: IntArray
    """The level that each node tests, or -1 for a leaf."""
    low: IntArray
    high: IntArray
    entry_offsets: IntArray
    """The index of each leaf's first entry, followed by the number of entries."""
    codes: IntArray
    """The code of each entry, increasing within a leaf."""
    counts: IntArray
    """The row count of each entry."""

    @classmethod
    def fit(
        cls,
        records: NDArray[np.int32],
        counts: IntArray,
        level: int,
        max_cardinality: int,
        min_count: int,
        numeric_code_count: int = 0,
        candidate_levels: IntArray | None = None,
    ) -> Self:
        """Split the records into contexts of at least `min_count` rows, and prune the splits that chance explains.

        The first `numeric_code_count` codes of `level` are in the order of numbers or times.
        The splits test only `candidate_levels`, which are by default all earlier levels.
        """
        from bpformat.probability import growth_kernels, sampling_kernels

        options = numeric_code_count, max_cardinality, min_count
        parent_levels = np.arange(level) if candidate_levels is None else candidate_levels
        if len(parent_levels) > MAX_PARENTS:
            costs = growth_kernels.compute_split_costs(records, counts, level, parent_levels, *options)
            parent_levels = np.sort(parent_levels[np.argsort(costs, kind="stable")[:MAX_PARENTS]])
        tested_levels, low, high, benefits = growth_kernels.build_context_tree(
            records, counts, level, parent_levels, *options
        )
        is_retained = growth_kernels.prune_context_tree(tested_levels, benefits)
        tested_levels, low, high = tested_levels[is_retained], low[is_retained], high[is_retained]
        leaves = sampling_kernels.find_leaves(records, tested_levels, low, high, _index_nodes(tested_levels))
        entry_keys, entry_indices = np.unique(leaves * max_cardinality + records[level], return_inverse=True)
        entry_counts = np.bincount(entry_indices, counts).astype(np.int64)
        entry_offsets = lengths_to_offsets(np.bincount(entry_keys // max_cardinality))
        entry_codes = entry_keys % max_cardinality
        return cls(tested_levels, low, high, entry_offsets, entry_codes, entry_counts)

    @cached_property
    def child_or_leaf(self) -> IntArray:
        """For a split, the node index of its first child. For a leaf, its index among the leaves."""
        return _index_nodes(self.tested_levels)

    @cached_property
    def leaf_row_counts(self) -> IntArray:
        return np.add.reduceat(self.counts, self.entry_offsets[:-1])

    @cached_property
    def parent_levels(self) -> list[int]:
        """The levels that any split tests."""
        return np.unique(self.tested_levels[self.tested_levels >= 0]).tolist()

    def find_entries(self, prefix: tuple[int, ...]) -> tuple[IntArray, IntArray]:
        """Return the codes and counts in the context of a row whose earlier columns have the codes `prefix`."""
        node = 0
        while self.tested_levels[node] >= 0:
            is_in_range = self.low[node] <= prefix[self.tested_levels[node]] <= self.high[node]
            node = self.child_or_leaf[node] + (not is_in_range)
        leaf = self.child_or_leaf[node]
        entries = slice(self.entry_offsets[leaf], self.entry_offsets[leaf + 1])
        return self.codes[entries], self.counts[entries]

    def find_leaves(self, codes: NDArray[np.int32]) -> IntArray:
        """Return the leaf index of each row of `codes`."""
        from bpformat.probability import sampling_kernels

        return sampling_kernels.find_leaves(codes, self.tested_levels, self.low, self.high, self.child_or_leaf)


class AllowedEntries:
    """The entries of a context tree whose codes a condition allows, indexed for sampling."""

    def __init__(self, context_tree: ContextTree, allowed_fractions: FloatArray | None) -> None:
        codes = context_tree.codes
        fractions = np.ones(len(codes)) if allowed_fractions is None else allowed_fractions[codes]
        is_allowed = fractions > 0
        self.context_tree = context_tree
        self.codes, self.counts = codes[is_allowed], context_tree.counts[is_allowed]
        self.weights = self.counts * fractions[is_allowed]
        """The expected number of each entry's rows that satisfy the condition."""
        self.entry_offsets = lengths_to_offsets(is_allowed)[context_tree.entry_offsets]
        leaves = np.repeat(np.arange(len(self.entry_offsets) - 1), np.diff(self.entry_offsets))
        leaf_weights = np.bincount(leaves, self.weights, len(self.entry_offsets) - 1)
        # Normalizing each leaf keeps a small weight from vanishing in the sum over earlier leaves.
        self._cumulative_weights = np.cumulative_sum(self.weights / leaf_weights[leaves], include_initial=True)
        self.leaf_probabilities = leaf_weights / context_tree.leaf_row_counts
        """The probability of the condition in each leaf."""

    def draw_codes(self, codes: NDArray[np.int32], level: int, uniform_draws: FloatArray) -> IntArray:
        """Fill `codes[level]` and return each row's leaf. A row whose leaf has no allowed entry is unchanged."""
        from bpformat.probability import sampling_kernels

        leaves = self.context_tree.find_leaves(codes)
        sampling_kernels.sample_entries(
            leaves, uniform_draws, self.entry_offsets, self._cumulative_weights, self.codes, codes[level]
        )
        return leaves


class RemainingEntries:
    """The counts of a context tree that a sample has not yet drawn. An exhausted context is refilled.

    Each draw still has the probabilities of its context. The counts already have the sampling noise of the table, and
    independent draws would add as much again.
    """

    def __init__(self, context_tree: ContextTree) -> None:
        self._context_tree = context_tree
        self._cumulative_counts = lengths_to_offsets(context_tree.counts)
        self._remaining = np.zeros_like(context_tree.counts), np.zeros_like(context_tree.leaf_row_counts)

    def draw_codes(self, codes: NDArray[np.int32], level: int, uniform_draws: FloatArray) -> None:
        """Fill `codes[level]`."""
        from bpformat.probability import sampling_kernels

        tree = self._context_tree
        state = tree.entry_offsets, self._cumulative_counts, *self._remaining
        sampling_kernels.sample_without_replacement(
            tree.find_leaves(codes), uniform_draws, *state, tree.codes, codes[level]
        )


def _index_nodes(tested_levels: IntArray) -> IntArray:
    is_split = tested_levels >= 0
    split_counts = np.cumsum(is_split)
    return np.where(is_split, 2 * split_counts - 1, np.arange(len(is_split)) - split_counts)
