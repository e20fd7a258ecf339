"""`where`, `match_on`, `before` and leave-one-out votes, compared with a brute-force oracle."""

import numpy as np
import pytest

import bpformat as bp
from bpformat.search import searcher
from tests.query.filter_oracle import TARGETS, assert_matches_oracle, make_cases, write_file, write_shards


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("write", [write_file, write_shards])
def test_filters_match_oracle(tmp_path, write, target):
    path, stored = write(tmp_path, target)
    with bp.open(path) as dataset:
        for seed in range(12):
            assert_matches_oracle(dataset, stored, target, seed)


def test_batches_that_are_split_match_oracle(tmp_path, monkeypatch):
    monkeypatch.setattr(searcher, "MAX_BATCH_HITS", 200)
    path, stored = write_file(tmp_path, "label")
    with bp.open(path) as dataset:
        for seed in range(3):
            assert_matches_oracle(dataset, stored, "label", seed)


@pytest.mark.parametrize("match_on", [[], ["region"], ["account"]])
@pytest.mark.parametrize("metric", ["hamming", "ercp"])
def test_index_with_several_regions_matches_masked_search(tmp_path, match_on, metric):
    noise = {f"noise{index}": values for index, values in enumerate(np.random.default_rng(0).random((8, 14_020)))}
    table = make_cases(14_020, 0).assign(**noise, account=np.arange(14_020) % 3000)
    stored, queries = table[:14_000], table[14_000:]
    options = {"target": "label", "keep": ["region", "account", "day"], "drop": ["key", "amount"], "trees": 8}
    with bp.compress(stored, tmp_path / "a.bitpaths", **options) as dataset:
        distances, ids = dataset.kneighbors(queries, match_on=match_on, before="day", metric=metric)
        for index, (_, query) in enumerate(queries.iterrows()):
            mask = (stored["day"] < query["day"]) & (stored[match_on] == query[match_on]).all(axis=1)
            expected = dataset.kneighbors(queries[index : index + 1], where=mask.to_numpy(), metric=metric)
            np.testing.assert_array_equal([[distances[index]], [ids[index]]], expected)
