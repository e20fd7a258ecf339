from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from sklearn.ensemble import RandomForestClassifier

import bpformat as bp
from bpformat.training.labels import EncodedLabels
from bpformat.training.tuning.voting import NeighborVoter, truncate_codes


@pytest.mark.parametrize("metric", ["hamming", "leaf", "ercp"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_voter_matches_file_of_forest_prefix(metric, class_weight, table, new_rows, tmp_path):
    table, new_rows = (frame[["size", "count", "label"]] for frame in (table, new_rows))

    def compress_with_trees(trees):
        model = RandomForestClassifier(trees, max_depth=5, random_state=0).fit(table[["size", "count"]], table["label"])
        return bp.compress(table, tmp_path / str(trees), target="label", forest=model, class_weight=class_weight)

    full, prefix = compress_with_trees(9), compress_with_trees(3)
    labels = EncodedLabels.from_columns([pa.array(table["label"].tolist())], "classification", class_weight)
    k_values, weightings = (10, 1, 40, 3), ("uniform", "distance")
    for dataset in (full, prefix):
        forest = replace(full.forest.forest, node_numbers=None).truncate(dataset.forest.trees)
        voter = NeighborVoter(forest, truncate_codes(full.codes(), forest.code_bits), labels, 1)
        actual = voter.predict(truncate_codes(full.encode(new_rows), forest.code_bits), metric, k_values, weightings)
        expected = [
            dataset.predict_proba(new_rows, k, weights=weights, metric=metric)
            for k, weights in product(k_values, weightings)
        ]
        np.testing.assert_allclose(actual, expected, atol=1e-12)
