"""The preselection of parents in a wide table."""

import numpy as np

from bpformat import ProbabilityTree
from bpformat.probability.screening import MAX_CANDIDATES, iter_candidate_parents


def test_distant_parents_are_found_even_without_linear_correlation():
    table = np.random.default_rng(0).integers(0, 3, (300, 2 * MAX_CANDIDATES + 20))
    table[:, -2], table[:, -1] = 2 - table[:, 140], table[:, 150] == 1
    table[:, 200] = 0
    candidate_counts = list(map(len, iter_candidate_parents(table.T)))
    assert candidate_counts == [min(level, MAX_CANDIDATES) for level in range(table.shape[1])]
    sample = ProbabilityTree.fit(table, columns=range(table.shape[1]), min_count=20).sample(200, seed=0).to_numpy()
    assert np.array_equal(sample[:, -2], 2 - sample[:, 140])
    assert np.array_equal(sample[:, -1], sample[:, 150] == 1)
