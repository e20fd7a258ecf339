"""Decoding of tables with many categories or many columns."""

import numpy as np
import pandas as pd

import bpformat as bp


def test_decode_chooses_most_frequent_allowed_category(tmp_path):
    rng = np.random.default_rng(0)
    categories = rng.permutation(200)
    # Each category has a distinct frequency.
    shops = rng.permutation(np.repeat(categories, np.arange(2, 202)))
    table = pd.DataFrame({"shop": pd.Categorical([f"s{shop}" for shop in shops]), "y": shops * 1.5})
    dataset = bp.compress(table, tmp_path / "shops.bitpaths", target="y", trees=2, depth=3)
    ids, counts = np.arange(100), table["shop"].value_counts()
    expected = [max(allowed, key=counts.get) for allowed in dataset.bounds(ids)["categories"]]
    assert dataset.decode(ids)["shop"].tolist() == expected


def test_decode_invents_no_missing_values(tmp_path):
    """A table this wide stores no quantiles, so the distributions are estimated from the codes."""
    features = np.random.default_rng(0).standard_normal((200, 1500), np.float32)
    dataset = bp.compress(features, tmp_path / "wide.bitpaths", trees=10, depth=6)
    is_tested = dataset.bounds(range(200))["tested"].to_numpy().reshape(features.shape)
    np.testing.assert_array_equal(dataset.decode().notna(), is_tested)
