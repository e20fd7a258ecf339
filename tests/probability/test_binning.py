import msgpack
import numpy as np
import pandas as pd
import pytest

from bpformat import Notice
from bpformat.container import unpack_record
from bpformat.probability.tree import ProbabilityTree


def fit_with_pooling(column):
    with pytest.warns(Notice, match="pooled"):
        return ProbabilityTree.fit(pd.DataFrame({"a": column}), min_count=20)


def get_root_counts(tree):
    return dict(zip(tree.root.values, tree.root.counts, strict=True))


def test_explicit_edges_match_pandas_cut(tmp_path):
    frame, edges = pd.DataFrame({"age": [1, 18, 19, 65, 66, np.nan, 30]}), [0, 18, 65, 120, 130]
    ProbabilityTree.fit(frame, bins={"age": edges}).save(tmp_path / "t.ptree")
    tree = ProbabilityTree.load(tmp_path / "t.ptree")
    assert get_root_counts(tree) == {pd.Interval(18, 65): 3, pd.Interval(0, 18): 2, pd.Interval(65, 120): 1, None: 1}
    assert tree.sample(5).age.dtype == pd.cut(frame.age, edges).dtype
    assert [tree.count({"age": age}) for age in (pd.Interval(18, 65), "(18, 65]", 40, "40", 500)] == [3, 3, 3, 3, 0]


def test_bin_count_gives_equal_frequencies_and_edges_disclose_no_value():
    values = np.append(np.random.default_rng(0).lognormal(size=998), [-np.inf, np.inf])
    tree = ProbabilityTree.fit({"x": values, "few": np.arange(1000) % 3, "text": ["a"] * 1000}, bins=4)
    assert max(tree.root.counts) - min(tree.root.counts) <= 2
    assert not {interval.right for interval in tree.root.values} & set(values[:998])
    assert tree.sample(1).dtypes.map(str).tolist()[:2] == ["category", "int64"]


def test_rare_text_becomes_other():
    assert get_root_counts(fit_with_pooling(["a"] * 30 + [f"name{n}" for n in range(25)])) == {"a": 30, "(other)": 25}


def test_rare_pooled_value_merges_into_most_frequent_value():
    assert get_root_counts(fit_with_pooling(["a"] * 30 + ["b"] * 25 + ["c", None])) == {"a": 32, "b": 25}


def test_few_rare_numbers_map_to_nearest_frequent_value_and_keep_dtype():
    tree = fit_with_pooling(np.array([1] * 50 + [10] * 40 + [2, 9, 99], np.uint8))
    assert get_root_counts(tree) == {1: 51, 10: 42}
    assert tree.sample(1).a.dtype == np.uint8


def test_many_rare_numbers_and_timestamps_are_binned():
    intervals = get_root_counts(fit_with_pooling(np.arange(100) / 7))
    assert len(intervals) == 5 and all(isinstance(value, pd.Interval) for value in intervals)
    days = pd.date_range("2020", periods=30)
    assert set(fit_with_pooling(days).sample(500, seed=0).a) == set(days[2:-2])


def test_rare_categories_are_not_stored(tmp_path):
    tree = fit_with_pooling(pd.Categorical(["z"] * 30 + ["y"] * 30 + ["secret"], ["z", "secret", "secret too", "y"]))
    tree.save(tmp_path / "t.ptree")
    document = msgpack.unpackb((tmp_path / "t.ptree").read_bytes())
    assert "secret" not in repr([document["columns"], unpack_record(document["body"])])
    assert tree.sample(1).a.cat.categories.tolist() == ["z", "y"]


@pytest.mark.filterwarnings("ignore::bpformat.Notice")
@pytest.mark.parametrize("seed", range(8))
def test_every_value_of_every_type_has_min_count_rows(all_types_table, seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame = all_types_table.iloc[rng.choice(3, rng.integers(8, 120), p=rng.dirichlet([0.6] * 3))]
    frame = frame.assign(skewed=rng.geometric(0.3, len(frame)), binned=rng.normal(size=len(frame)))
    ProbabilityTree.fit(frame, bins={"binned": [-9, -2, 0, 2, 9]}, min_count=8).save(tmp_path / "t.ptree")
    tree = ProbabilityTree.load(tmp_path / "t.ptree")
    for name, column in tree.sample(2000, seed=0, intervals=True).items():
        row_counts = [tree.count({name: value}) for value in column.drop_duplicates().astype(object)]
        assert min(row_counts) >= 8 and sum(row_counts) == len(frame)
