"""Rounding never takes a probability or a voter's weight above 1."""

import numpy as np
import pytest

import bpformat as bp


@pytest.mark.parametrize("class_weight", [None, {0: 0.3, 1: 0.7}])
def test_probabilities_and_weights_are_at_most_one(tmp_path, class_weight):
    matrix = np.random.default_rng(0).normal(size=(3000, 6))
    labels = (matrix[:1000, 0] > 0).astype(int)
    stored, queries = np.repeat(matrix[:1000], 3, axis=0), matrix[1000:]
    options = {"target": np.repeat(labels, 3), "class_weight": class_weight, "trees": 30, "depth": 6}
    with bp.compress(stored, tmp_path / "a.bitpaths", **options) as dataset:
        for k in (1, 7, 20):
            probabilities = dataset.predict_proba(queries, k, weights="distance")
            assert (probabilities.min(), probabilities.max()) == (0, 1)
            np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    with bp.compress(matrix[:1000], tmp_path / "b.bitpaths", **options | {"target": labels}) as dataset:
        assert dataset.precedents(queries, 1, weights="distance")["weight"].max() == 1
