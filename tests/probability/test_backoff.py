import itertools

import numpy as np
import pandas as pd
import pytest

from bpformat import InputError
from bpformat.probability import backoff
from bpformat.probability.contexts import ContextTree
from bpformat.probability.records import count_records
from bpformat.probability.tree import ProbabilityTree


def make_markov_table(seed, row_count=400, column_count=5, cardinality=3):
    """Generate a table in which each column copies its predecessor with probability 0.6."""
    rng = np.random.default_rng(seed)
    table = rng.integers(0, cardinality, (row_count, column_count))
    for index in range(1, column_count):
        table[:, index] = np.where(rng.random(row_count) < 0.6, table[:, index - 1], table[:, index])
    return table


def compute_joint(tree):
    """Compute the probability of every record by traversing its path."""
    probabilities = np.zeros((3,) * len(tree.columns))
    for record in itertools.product(range(3), repeat=probabilities.ndim):
        probabilities[record] = np.prod(tree.oracle(record))
    return probabilities


def compute_entropy(values):
    counts = np.unique(values, return_counts=True)[1]
    return -(counts * np.log(counts / len(values))).sum()


@pytest.mark.parametrize("seed", range(6))
def test_context_tree_selects_min_entropy_split_and_counts_leaf_rows(seed):
    table = make_markov_table(seed, cardinality=5)
    records, counts = count_records(table.T, [5] * 5)
    context_tree = ContextTree.fit(records.astype(np.int32), counts, level=4, max_cardinality=5, min_count=20)

    def compute_cost(column, low, high):
        is_left = (low <= table[:, column]) & (table[:, column] <= high)
        return (
            compute_entropy(table[is_left, 4]) + compute_entropy(table[~is_left, 4])
            if 20 <= is_left.sum() <= 380
            else np.inf
        )

    min_cost = min(compute_cost(column, low, high) for column in range(4) for high in range(5) for low in (0, high))
    assert compute_cost(context_tree.tested_levels[0], context_tree.low[0], context_tree.high[0]) == pytest.approx(
        min_cost
    )
    leaves = context_tree.find_leaves(np.ascontiguousarray(table.T, np.int32))
    assert np.bincount(leaves).min() >= 20
    for row, leaf in zip(table[:40], leaves, strict=False):
        expected = np.unique(table[leaves == leaf, 4], return_counts=True)
        np.testing.assert_array_equal(context_tree.find_entries(tuple(row)), expected)


def test_significant_contexts_keep_exact_probabilities():
    table = make_markov_table(0, row_count=5000, column_count=2)
    assert compute_joint(ProbabilityTree.fit(table, min_count=20)) == pytest.approx(
        compute_joint(ProbabilityTree.fit(table))
    )


def test_xor_dependency_is_learned():
    a, b = np.array(list(itertools.product([0, 1], repeat=2)) * 30).T
    sample = ProbabilityTree.fit({"a": a, "b": b, "c": a ^ b}, min_count=20).sample(500, seed=0)
    assert (sample.c == sample.a ^ sample.b).all()


def test_rare_contexts_back_off_to_distant_informative_column():
    table = np.random.default_rng(0).integers(0, 3, (300, 60))
    table[:, -1] = table[:, 2]
    tree = ProbabilityTree.fit(table, min_count=20)
    sample = tree.sample(1000, seed=0)
    assert (sample[59] == sample[2]).all()
    assert tree.compare(table, sample).copied == 0


@pytest.mark.parametrize("seed", range(4))
def test_probability_and_mode_match_enumerated_joint(seed):
    tree = ProbabilityTree.fit(make_markov_table(seed), columns=range(5), min_count=20)
    probabilities = compute_joint(tree)
    assert probabilities.sum() == pytest.approx(1) == tree.probability({})
    assert tree.probability({4: 1}) == pytest.approx(probabilities[..., 1].sum())
    assert tree.probability({1: [0, 2], 3: 1}) == pytest.approx(probabilities[:, [0, 2], :, 1].sum())
    values, probability = tree.mode()
    assert probability == pytest.approx(probabilities.max()) == probabilities[tuple(values)]


@pytest.mark.parametrize("max_enumerated_cells", [backoff.MAX_ENUMERATED_CELLS, 0], ids=["enumeration", "rejection"])
def test_conditioned_samples_follow_the_posterior(monkeypatch, max_enumerated_cells):
    monkeypatch.setattr(backoff, "MAX_ENUMERATED_CELLS", max_enumerated_cells)
    tree = ProbabilityTree.fit(make_markov_table(0), columns=range(5), min_count=20)
    expected = np.zeros((3,) * 5)
    expected[:, 1:, :, 0] = compute_joint(tree)[:, 1:, :, 0]
    sample = tree.sample(200_000, seed=0, given={1: [1, 2], 3: 0}).to_numpy()
    observed = np.bincount(np.ravel_multi_index(sample.T, expected.shape), minlength=expected.size) / len(sample)
    assert np.abs(observed - expected.ravel() / expected.sum()).sum() / 2 < 0.01


def test_probability_above_enumeration_limit_is_estimated_only_with_tolerance(monkeypatch):
    tree = ProbabilityTree.fit(make_markov_table(0), columns=range(5), min_count=20)
    exact_probability = tree.probability({2: 0, 4: 1})
    monkeypatch.setattr(backoff, "MAX_ENUMERATED_CELLS", 0)
    with pytest.raises(InputError, match="tolerance="):
        tree.probability({2: 0, 4: 1})
    assert tree.probability({2: 0, 4: 1}, tolerance=0.01) == pytest.approx(exact_probability, rel=0.04)


def test_inference_beyond_work_limit_raises(monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(0, 4, (400, 40)))
    table["a"] = table["b"] = (table[0] + table[39]).clip(1, 5)
    tree = ProbabilityTree.fit(table, min_count=20)
    with pytest.raises(InputError, match="max_record"):
        tree.mode()
    monkeypatch.setattr(backoff, "MAX_ENUMERATED_CELLS", -1)
    with pytest.raises(InputError, match="impossible or too rare"):
        tree.sample(1, given={38: 0, "a": 1, "b": 5})
    with pytest.raises(InputError, match="stores no rows"):
        tree.count({0: 1, 1: 1})
    assert tree.count({"a": [1, 2]}) == (table.a <= 2).sum()
