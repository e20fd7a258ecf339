from unittest import mock

import pytest

import bpformat as bp


@pytest.mark.parametrize("rare_name", ["Never-worked", "Probably-retired"])
def test_file_without_statistics_decodes_inseparable_categories_as_the_shortest_name(rare_name, tmp_path):
    table = {"job": ["Federal"] * 40 + ["Private"] * 50 + [rare_name] * 2, "y": [True] * 40 + [False] * 52}
    with mock.patch("bpformat.training.pipeline.summarize_columns", return_value=()):
        dataset = bp.compress(table, tmp_path / "jobs", target="y", forest="boosted", trees=3)
    assert dataset.decode()["job"].tolist() == ["Federal"] * 40 + ["Private"] * 52
