"""A generalizing tree draws from each context without replacement."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bpformat import ProbabilityTree


@pytest.mark.parametrize("cardinality", [1, 2, 7, 8, 13])
def test_each_pass_reproduces_the_counts_of_a_context(cardinality, tmp_path):
    values = np.repeat(np.arange(cardinality), 20 + 3 * np.arange(cardinality))
    ProbabilityTree.fit({"x": values}, min_count=20).save(tmp_path / "t.ptree")
    sample = ProbabilityTree.load(tmp_path / "t.ptree").sample(60 * len(values), seed=0)
    assert (np.sort(sample["x"].to_numpy().reshape(60, -1)) == values).all()


def test_every_row_of_a_pass_has_the_probabilities_of_the_tree():
    table = pd.DataFrame({"x": [0, 0, 1, 1] * 5, "y": [0] * 4 + [1] * 4 + [2] * 12})
    passes = ProbabilityTree.fit(table, min_count=4).sample(20 * 4000, seed=0).to_numpy().reshape(4000, 20, 2)
    for row_index in (0, 10, 19):
        frequencies = np.bincount(passes[:, row_index] @ [3, 1]) / 4000
        assert frequencies == pytest.approx([0.1, 0.1, 0.3] * 2, abs=0.025)


def test_file_of_release_1_0_has_independent_rows():
    tree = ProbabilityTree.load(Path(__file__).parents[1] / "conformance" / "golden" / "generalising.ptree")
    first_columns = (tree.sample(tree.rows, seed=seed)[tree.columns[0]] for seed in range(10))
    assert len({tuple(column.value_counts()) for column in first_columns}) > 1
