"""The generalizing probability tree: each column is drawn from a context of at least `min_count` rows.

Unlike the exact tree, it has far more paths than source rows, so queries require inference. Inference is exact within
a fixed work limit, and raises `InputError` beyond it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.parallel import map_parallel
from bpformat._utils.progress import track_progress
from bpformat.errors import InputError, check_integrity
from bpformat.probability.contexts import AllowedEntries, ContextTree, RemainingEntries
from bpformat.probability.distribution import Condition, NodeKey, SampledCodes, Sampler
from bpformat.probability.domain import ColumnDomain
from bpformat.probability.screening import iter_candidate_parents
from bpformat.typing import FloatArray, IntArray

MAX_ENUMERATED_CELLS = 1 << 25
"""The maximum number of codes that exact inference writes while it enumerates partial records."""
MAX_PROPOSED_CELLS = 1 << 28
"""The maximum number of codes that rejection sampling or estimation may draw and discard."""
_CELLS_PER_BLOCK = 1 << 20
_MIN_ROWS_PER_BLOCK = 1024

type _CodeBlock = NDArray[np.int32]
type _EntriesByLevel = Mapping[int, AllowedEntries]


class _Enumeration(NamedTuple):
    """Partial records, as `codes[level, record]`, with their probabilities."""

    codes: _CodeBlock
    log_probabilities: FloatArray


class BackoffDistribution:
    """A `RowDistribution` with one context tree per level. The key of a node is the codes on its path."""

    ARRAY_NAMES = ("nodes", "tested", "low", "high", "entries", "codes", "counts")

    def __init__(self, context_trees: Sequence[ContextTree], *, has_replacement: bool) -> None:
        self.context_trees, self.has_replacement = context_trees, has_replacement

    @classmethod
    def fit(cls, records: IntArray, counts: IntArray, domains: Sequence[ColumnDomain], min_count: int) -> Self:
        codes, max_cardinality = np.ascontiguousarray(records, np.int32), max(map(len, domains))
        candidate_levels = list(iter_candidate_parents(codes))

        def fit_level(level: int) -> ContextTree:
            options = max_cardinality, min_count, domains[level].numeric_code_count, candidate_levels[level]
            return ContextTree.fit(codes, counts, level, *options)

        context_trees = []
        with track_progress("Building contexts", len(domains), "columns") as advance:
            for context_tree in map_parallel(fit_level, range(len(domains)), None):
                context_trees.append(context_tree)
                advance(1)
        return cls(context_trees, has_replacement=False)

    @property
    def row_count(self) -> int:
        return int(self.context_trees[0].counts.sum())

    @property
    def root_key(self) -> NodeKey:
        return ()

    def get_branches(self, key: NodeKey) -> tuple[IntArray, IntArray]:
        return self.context_trees[len(key)].find_entries(key)

    def follow_branch(self, key: NodeKey, code: int) -> tuple[float, NodeKey]:
        codes, counts = self.get_branches(key)
        return float(counts[codes == code].sum() / counts.sum()), (*key, code)

    def count_rows(self, condition: Condition) -> int:
        if len(condition) > 1:
            raise InputError(
                "A tree with min_count > 1 stores no rows, so count() accepts a condition on one column, got "
                f"{len(condition)}; use probability(), or a tree with min_count=1."
            )
        if not condition:
            return self.row_count
        [(level, allowed_fractions)] = condition.items()
        return int(AllowedEntries(self.context_trees[level], allowed_fractions).counts.sum())

    def compute_probability(self, condition: Condition, tolerance: float | None) -> float:
        dependencies = self._collect_dependencies(condition)
        enumeration = _enumerate_records(dependencies)
        if enumeration is not None:
            return min(float(np.exp(enumeration.log_probabilities).sum()), 1.0)
        if tolerance is None:
            raise InputError(
                f"This probability depends on {len(dependencies)} columns, with too many combinations to sum exactly; "
                "pass tolerance=0.01 for an estimate with that relative standard error."
            )
        return self._estimate_probability(dependencies, tolerance)

    def find_mode(self) -> tuple[IntArray, float]:
        """Lower a pruning threshold until a complete record exceeds it. A prefix bounds its records' probability."""
        entries_by_level = {level: AllowedEntries(tree, None) for level, tree in enumerate(self.context_trees)}
        for bits in range(2, 64, 2):
            enumeration = _enumerate_records(entries_by_level, min_log_probability=-bits * math.log(2))
            if enumeration is None:
                break
            codes, log_probabilities = enumeration
            if len(log_probabilities):
                return codes[:, log_probabilities.argmax()], math.exp(log_probabilities.max())
        raise InputError(
            "The mode cannot be determined exactly, because too many records have similar probabilities; "
            "use max_record() for the greedy path, or fit fewer columns."
        )

    def create_sampler(self, condition: Condition, sample_size: int, rng: np.random.Generator) -> Sampler | None:
        """Draw the levels that `condition` depends on from their exact posterior, then the other levels in order."""
        dependencies = self._collect_dependencies(condition)
        enumeration = _enumerate_records(dependencies)
        if enumeration is None:
            self._check_rejection_cost(dependencies, sample_size)
            blocks = self._sample_by_rejection(dependencies, rng)
        elif len(enumeration.log_probabilities):
            blocks = self._sample_enumeration(enumeration, rng)
        else:
            return None
        other_levels = {
            level: AllowedEntries(tree, None) if self.has_replacement else RemainingEntries(tree)
            for level, tree in enumerate(self.context_trees)
            if level not in dependencies
        }
        buffered_codes, remaining_count = np.zeros((len(self.context_trees), 0), np.int32), sample_size

        def draw_rows(row_count: int) -> SampledCodes:
            nonlocal buffered_codes, remaining_count
            chunks: list[_CodeBlock] = [buffered_codes]
            available_count = buffered_codes.shape[1]
            while available_count < row_count:
                block = next(blocks)
                # The last block is truncated, but consumes the same random numbers as in a larger sample.
                codes = np.ascontiguousarray(block[:, :remaining_count])
                remaining_count -= codes.shape[1]
                for level, entries in other_levels.items():
                    entries.draw_codes(codes, level, rng.random(len(block[0])))
                chunks.append(codes)
                available_count += codes.shape[1]
            sampled_codes, buffered_codes = np.hsplit(np.hstack(chunks), [row_count])
            return SampledCodes(sampled_codes)

        return draw_rows

    def to_arrays(self) -> dict[str, IntArray]:
        arrays_by_level = [
            {
                "nodes": np.array([len(tree.tested_levels)]),
                "tested": tree.tested_levels + 1,
                "low": tree.low[tree.tested_levels >= 0],
                "high": tree.high[tree.tested_levels >= 0],
                "entries": np.diff(tree.entry_offsets),
                "codes": tree.codes,
                "counts": tree.counts,
            }
            for tree in self.context_trees
        ]
        return {name: np.concatenate([arrays[name] for arrays in arrays_by_level]) for name in self.ARRAY_NAMES}

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, IntArray],
        cardinalities: Sequence[int],
        row_count: int,
        min_count: int,
        *,
        has_replacement: bool,
    ) -> Self:
        """Validate and decode the result of `to_arrays`."""
        unread_arrays, cardinality_array = dict(arrays), np.array(cardinalities)
        context_trees = [
            _read_context_tree(unread_arrays, level, cardinality_array, row_count, min_count)
            for level in range(len(cardinalities))
        ]
        for name, unread in unread_arrays.items():
            check_integrity(not len(unread), f"array {name!r} is too long by {len(unread)} entries")
        return cls(context_trees, has_replacement=has_replacement)

    def _collect_dependencies(self, condition: Condition) -> _EntriesByLevel:
        """Return the allowed entries of the constrained levels and of their transitive parents, in level order."""
        levels = set(condition)
        for level in reversed(range(len(self.context_trees))):
            if level in levels:
                levels.update(self.context_trees[level].parent_levels)
        return {level: AllowedEntries(self.context_trees[level], condition.get(level)) for level in sorted(levels)}

    def _allocate_blocks(self) -> Iterator[_CodeBlock]:
        """Yield zeroed blocks indefinitely. Their size doubles up to a limit, so a small sample is cheap."""
        level_count = len(self.context_trees)
        row_count, max_row_count = _MIN_ROWS_PER_BLOCK, max(_CELLS_PER_BLOCK // level_count, _MIN_ROWS_PER_BLOCK)
        while True:
            yield np.zeros((level_count, row_count), np.int32)
            row_count = min(2 * row_count, max_row_count)

    def _sample_enumeration(self, enumeration: _Enumeration, rng: np.random.Generator) -> Iterator[_CodeBlock]:
        records, log_probabilities = enumeration
        cumulative_weights = np.cumsum(np.exp(log_probabilities - log_probabilities.max()))
        for codes in self._allocate_blocks():
            draws = rng.random(codes.shape[1]) * cumulative_weights[-1]
            codes[: len(records)] = records[:, cumulative_weights[:-1].searchsorted(draws, "right")]
            yield codes

    def _draw_proposals(
        self, dependencies: _EntriesByLevel, rng: np.random.Generator
    ) -> Iterator[tuple[_CodeBlock, FloatArray]]:
        """Yield blocks of rows forced to satisfy the condition, with their likelihoods relative to the maximum."""
        for codes in self._allocate_blocks():
            weights = np.ones(codes.shape[1])
            for level, entries in dependencies.items():
                leaves = entries.draw_codes(codes, level, rng.random(len(weights)))
                weights *= entries.leaf_probabilities[leaves] / entries.leaf_probabilities.max()
            yield codes, weights

    def _sample_by_rejection(self, dependencies: _EntriesByLevel, rng: np.random.Generator) -> Iterator[_CodeBlock]:
        for codes, weights in self._draw_proposals(dependencies, rng):
            yield codes.compress(rng.random(len(weights)) < weights, axis=1)

    def _check_rejection_cost(self, dependencies: _EntriesByLevel, sample_size: int) -> None:
        """Raise `InputError` if rejection sampling would exceed its limit. The result is the same for every seed."""
        proposals = self._draw_proposals(dependencies, np.random.default_rng(0))
        acceptance_rate = np.concatenate([next(proposals)[1] for _ in range(6)]).mean()
        max_sample_size = int(acceptance_rate * MAX_PROPOSED_CELLS / len(self.context_trees))
        if acceptance_rate < 0.01 and max(sample_size, 1) > max_sample_size:
            advice = f"request at most {max_sample_size:,} rows, or " if max_sample_size else ""
            raise InputError(
                f"The condition is impossible or too rare in this tree to draw {sample_size:,} rows exactly; "
                f"{advice}fit with its columns first."
            )

    def _estimate_probability(self, dependencies: _EntriesByLevel, tolerance: float) -> float:
        """Estimate the probability of the condition by likelihood weighting."""
        proposals = self._draw_proposals(dependencies, np.random.default_rng(0))
        proposal_count, weight_sum, squared_weight_sum = 0, 0.0, 0.0
        while proposal_count * len(self.context_trees) < MAX_PROPOSED_CELLS:
            _, weights = next(proposals)
            proposal_count += len(weights)
            weight_sum += float(weights.sum())
            squared_weight_sum += float(weights @ weights)
            # The uncentered second moment overstates the variance, so a few large weights cannot end the loop early.
            if squared_weight_sum > 0 and math.sqrt(squared_weight_sum) <= tolerance * weight_sum:
                max_likelihood = math.prod(entries.leaf_probabilities.max() for entries in dependencies.values())
                return float(weight_sum / proposal_count * max_likelihood)
        raise InputError(
            f"The condition is impossible or too rare in this tree to estimate with tolerance={tolerance:g}; "
            "increase tolerance, or fit with its columns first."
        )


def _enumerate_records(
    entries_by_level: _EntriesByLevel, min_log_probability: float = -math.inf
) -> _Enumeration | None:
    """Enumerate the allowed combinations of codes on the given levels, or return None if that exceeds the limit."""
    log_probabilities = np.zeros(1)
    if any(not len(entries.codes) for entries in entries_by_level.values()):
        return _Enumeration(np.zeros((0, 0), np.int32), log_probabilities[:0])
    codes = np.zeros((max(entries_by_level, default=0) + 1, 1), np.int32)
    cell_count = 0
    for level, entries in entries_by_level.items():
        # Extend each prefix with every allowed entry of its leaf.
        leaves = entries.context_tree.find_leaves(codes)
        branch_counts = np.diff(entries.entry_offsets)[leaves]
        if (record_count := int(branch_counts.sum())) > 1:
            cell_count += record_count * max(len(codes), 8)
        if cell_count > MAX_ENUMERATED_CELLS:
            return None
        prefix_indices = np.repeat(np.arange(len(leaves)), branch_counts)
        entry_shifts = entries.entry_offsets[leaves] - lengths_to_offsets(branch_counts)[:-1]
        entry_indices = np.arange(record_count) + entry_shifts[prefix_indices]
        probabilities = entries.weights[entry_indices] / entries.context_tree.leaf_row_counts[leaves[prefix_indices]]
        log_probabilities = log_probabilities[prefix_indices] + np.log(probabilities)
        is_retained = log_probabilities >= min_log_probability
        codes, log_probabilities = codes.take(prefix_indices[is_retained], axis=1), log_probabilities[is_retained]
        codes[level] = entries.codes[entry_indices[is_retained]]
    return _Enumeration(codes, log_probabilities)


def _read_context_tree(
    unread_arrays: dict[str, IntArray], level: int, cardinalities: IntArray, row_count: int, min_count: int
) -> ContextTree:
    """Validate the context tree at the start of `unread_arrays`, and remove it from them."""

    def read_values(name: str, length: int) -> IntArray:
        array = unread_arrays[name]
        check_integrity(0 <= length <= len(array), f"array {name!r} is too short")
        unread_arrays[name] = array[length:]
        return array[:length].astype(np.int64)

    def check(condition: object, reason: str) -> None:
        check_integrity(condition, f"in column {level}, {reason}")

    cardinality = cardinalities[level]
    tested_levels = read_values("tested", read_values("nodes", 1)[0]) - 1
    splits = np.flatnonzero(tested_levels >= 0)
    check(len(tested_levels) == 2 * len(splits) + 1, "the leaf count must be the split count plus 1")
    check(np.all(splits <= 2 * np.arange(len(splits))), "a split's children must come after it")
    check(tested_levels.max() < level, "a split must test an earlier column")

    low, high = np.zeros_like(tested_levels), np.zeros_like(tested_levels)
    low[splits], high[splits] = read_values("low", len(splits)), read_values("high", len(splits))
    check(
        np.all((low <= high)[splits] & (high[splits] < cardinalities[tested_levels[splits]])),
        "a split must have low <= high < the tested column's value count",
    )

    entry_counts = read_values("entries", len(splits) + 1)
    check(
        entry_counts.min() > 0 and entry_counts.max() <= cardinality,
        f"a leaf must have from 1 to {cardinality} entries",
    )
    entry_offsets = lengths_to_offsets(entry_counts)
    codes, counts = read_values("codes", entry_offsets[-1]), read_values("counts", entry_offsets[-1])
    check(codes.max() < cardinality, "a code is out of range")
    check(np.isin(np.flatnonzero(np.diff(codes) <= 0) + 1, entry_offsets).all(), "a leaf's codes must increase")
    check(
        counts.min() > 0 and counts.sum(dtype=float) == row_count,
        f"'counts' must be positive and sum to the row count {row_count}",
    )

    context_tree = ContextTree(tested_levels, low, high, entry_offsets, codes, counts)
    check(context_tree.leaf_row_counts.min() >= min_count, f"a context has fewer rows than min_count={min_count}")
    return context_tree
