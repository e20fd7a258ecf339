import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

import bpformat as bp


@pytest.fixture(scope="module", params=["random", "boosted", "clustering", "archive", "sets"])
def dataset(request, table, tmp_path_factory):
    options = {"layout": "archive"} if request.param == "archive" else {"forest": request.param}
    if request.param == "sets":
        features = table.drop(columns=["label", "day"]).astype({"color": "category", "count": "category"})
        options["forest"] = HistGradientBoostingClassifier(max_iter=5).fit(features, table["label"])
    return bp.compress(table, tmp_path_factory.mktemp("decoding") / "file", target="label", **options)


def test_representative_values_encode_to_the_stored_codes(dataset):
    np.testing.assert_array_equal(dataset.encode(dataset.decode()), dataset.codes())
    pd.testing.assert_frame_equal(dataset.decode([9, 2]), dataset.decode().loc[[9, 2]], check_dtype=False)


def test_every_source_value_lies_within_its_bounds(dataset, table):
    for bounds in dataset.bounds(range(150)).itertuples():
        value = table.loc[bounds.id, bounds.column]
        if pd.isna(value):
            assert bounds.may_be_missing
            continue
        assert not bounds.must_be_missing
        assert bounds.categories is None or value in bounds.categories
        assert pd.isna(bounds.low) or bounds.low < value
        assert pd.isna(bounds.high) or value <= bounds.high


def test_retention_matches_bounds(dataset):
    retention, bounds = dataset.retention(), dataset.bounds()
    np.testing.assert_allclose(retention.sum(axis=1), 1)
    np.testing.assert_allclose(1 - retention["untested"], bounds.groupby("column", sort=False)["tested"].mean())
    color_bounds = bounds[bounds["column"] == "color"]
    is_pinned = (
        color_bounds["categories"].map(lambda categories: len(categories or ()) == 1) | color_bounds["must_be_missing"]
    )
    assert retention.loc["color", "pinned"] == pytest.approx(is_pinned.mean())
    assert is_pinned.any()


def test_untested_feature_decodes_as_missing_and_rule_uses_source_names(tmp_path):
    source = pd.DataFrame({"age": [10, 20, 30, 40] * 9, "same": 1.0, "band": ["a", "b", "b", "c"] * 9})
    dataset = bp.compress(source, tmp_path / "file", target="band")
    assert dataset.decode()["same"].isna().all()
    assert dataset.retention().loc["same"].tolist() == [0, 0, 1]
    low, high = dataset.bounds([1]).loc[0, ["low", "high"]]
    assert 10 < low < 20 < 30 < high < 40
    assert dataset.explain(1).startswith(f"{low:g} < age <= {high:g}")
