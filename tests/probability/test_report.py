import pandas as pd
import pytest

from bpformat.probability.tree import ProbabilityTree


def test_report_matches_pandas_reference(residents):
    tree = ProbabilityTree.fit(residents, min_count=20)
    sample = tree.sample(3000, seed=0)
    report = tree.compare(residents, sample)
    table_text, sample_text = (frame.astype(object).fillna("?").map(str) for frame in (residents, sample))

    def compute_distance(names):
        frequencies = [frame[names].value_counts(normalize=True) for frame in (table_text, sample_text)]
        return frequencies[0].sub(frequencies[1], fill_value=0).abs().sum() / 2

    assert report.one_column.tolist() == pytest.approx([compute_distance([name]) for name in residents])
    assert report.two_column.tolist() == pytest.approx(
        [compute_distance(list(pair)) for pair in report.two_column.index]
    )
    assert len(report.two_column) == 10
    assert report.copied == len(sample_text.merge(table_text.drop_duplicates(keep=False))) / 3000 > 0
    assert report.convergence[3000] == pytest.approx(report.one_column.mean())
    assert report.frequencies["town"].loc["Bay", "table"] == (residents.town == "Bay").mean()


def test_report_reads_binned_and_categorical_samples_from_a_file(residents, tmp_path):
    tree = ProbabilityTree.fit(residents, bins={"pay": 2})
    sample = tree.sample(500, seed=0)
    sample.to_csv(tmp_path / "sample.csv", index=False)
    report = tree.compare(residents, tmp_path / "sample.csv")
    pd.testing.assert_series_equal(report.two_column, tree.compare(residents, sample).two_column)
    assert report.two_column.max() < 0.15
    assert len(report.draw(tmp_path / "report.svg")) == 2


def test_single_column_report_has_no_pairs():
    text = str(ProbabilityTree.fit({"a": [1, 2]}).compare({"a": [1, 2]}))
    assert "Two-column" not in text and text.endswith("100.00%")
