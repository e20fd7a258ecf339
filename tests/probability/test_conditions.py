import numpy as np
import pandas as pd
import pytest

from bpformat import InputError
from bpformat.probability.tree import ProbabilityTree


@pytest.mark.parametrize(
    ("given", "query"),
    [
        ({"pay": slice(1, 3)}, "1 <= pay <= 3"),
        ({"pay": slice(None, 2.5)}, "pay <= 2"),
        ({"pay": pd.Interval(1, 3)}, "1 < pay <= 3"),
        ({"pay": [0, pd.Interval(3, 300, closed="left")]}, "pay == 0 or pay >= 3"),
        ({"score": slice(0.7, None)}, "score > 0.6"),
        ({"age": slice("adult", "middle")}, "age in ['adult', 'middle']"),
        ("age>adult", "age in ['middle', 'old']"),
        (["pay>-5", "pay<4", "town=Ash", "town=Bay"], "pay < 4 and town in ['Ash', 'Bay']"),
    ],
)
def test_ranges_match_a_pandas_query(residents, given, query):
    assert ProbabilityTree.fit(residents).count(given) == len(residents.query(query))


def test_time_bounds_are_parsed():
    tree = ProbabilityTree.fit({"day": pd.date_range("2024-01-01", periods=100)})
    assert tree.count(["day>=2024-02-01", "day<2024-03-01"]) == 29


def test_range_on_exact_intervals_must_not_divide_one(residents):
    tree = ProbabilityTree.fit(residents, bins={"pay": [-1, 1, 3, 9]})
    assert tree.count("pay>1") == tree.count({"pay": pd.Interval(1, 9)}) == (residents.pay > 1).sum()
    with pytest.raises(InputError, match=r"part of the interval \(1, 3\]"):
        tree.count("pay>2")


def test_probabilities_within_bins_match_the_sample():
    rng = np.random.default_rng(0)
    group = rng.integers(0, 2, 600)
    tree = ProbabilityTree.fit({"group": group, "x": rng.integers(0, 150, 600) + 50 * group}, min_count=20)
    sample, values = tree.sample(200_000, seed=0), [60, 61, 63, 170]
    given = {"x": [*values, slice(60, 61)]}
    expected = sample[sample.x.isin(values)]
    assert tree.probability(given) == pytest.approx(len(expected) / len(sample), rel=0.05)
    actual = tree.sample(20_000, seed=0, given=given)
    assert (actual.value_counts(normalize=True) - expected.value_counts(normalize=True)).abs().max() < 0.03
    assert tree.probability({"x": [60.5, 10**30, slice(900, None)]}) == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"town": slice("A", "B")}, "unordered text"),
        ({"age": slice("child", None)}, "not one of its categories"),
        ({"pay": slice(0, 4, 2)}, "step"),
        ({"pay": slice(np.nan, 4)}, "must not be missing"),
        (["pay>1", "pay>2"], "one bound on each side"),
        ("pay", "NAME=VALUE"),
        (5, "must be a dict"),
    ],
)
def test_invalid_conditions_raise_descriptive_errors(residents, given, message):
    with pytest.raises(InputError, match=message):
        ProbabilityTree.fit(residents).count(given)
