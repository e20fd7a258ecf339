import numpy as np
import pandas as pd
import pytest

from bpformat import InputError
from bpformat.probability.tree import ProbabilityTree


def compute_match_mask(frame, given):
    mask = np.ones(len(frame), bool)
    for name, values in given.items():
        values = values if isinstance(values, list) else [values]
        mask &= frame[name].isin([value for value in values if value is not None]) | (
            frame[name].isna() & (None in values)
        )
    return mask


@pytest.mark.parametrize("seed", range(12))
def test_every_node_matches_value_counts_of_rows_on_its_path(seed):
    rng = np.random.default_rng(seed)
    cardinalities = rng.choice([1, 2, 3, 300], rng.integers(1, 5))
    frame = pd.DataFrame(rng.integers(0, cardinalities, (rng.integers(1, 60), len(cardinalities))))
    stack = [(ProbabilityTree.fit(frame).root, frame)]
    while stack:
        node, subset = stack.pop()
        counts = subset[node.column].value_counts().sort_index().sort_values(ascending=False, kind="stable")
        assert (node.values, node.counts) == (counts.index.tolist(), counts.tolist())
        assert node.probabilities == (counts / len(subset)).tolist()
        for value, subtree in zip(node.values, node.subtrees, strict=True):
            assert (subtree is None) == (node.column == len(cardinalities) - 1)
            if subtree is not None:
                stack.append((subtree, subset[subset[node.column] == value]))


def test_rows_wider_than_a_64_bit_key_are_counted():
    rng = np.random.default_rng(0)
    table = np.hstack([rng.integers(0, 9, (4, 70))[rng.integers(0, 4, 200)], rng.integers(0, 3, (200, 1))])
    tree = ProbabilityTree.fit(table)
    for row, count in zip(*np.unique(table, axis=0, return_counts=True), strict=True):
        assert tree.count(dict(enumerate(row))) == count


def test_max_record_can_differ_from_mode():
    tree = ProbabilityTree.fit({"a": [1, 1, 1, 2, 2], "b": ["x", "y", "z", "x", "x"]})
    assert tree.max_record() == ([1, "x"], [0.6, 1 / 3])
    assert tree.mode() == ([2, "x"], 0.4)


def test_oracle_ends_with_zero_at_first_unknown_value():
    tree = ProbabilityTree.fit(np.array([[1, 1, 1], [1, 2, 1], [2, 2, 1], [1, 1, 2]], np.uint8))
    assert tree.oracle([]) == []
    assert tree.oracle([1, 1]) == [0.75, 2 / 3]
    assert tree.oracle([2, 1, 1]) == [0.25, 0.0]
    assert [tree.oracle([value, 1]) for value in (9, -1, 1.5, "x", None)] == [[0.0]] * 5
    with pytest.raises(InputError, match="4 values"):
        tree.oracle([1, 1, 1, 1])


def test_nodes_are_indexed_by_value(residents):
    node = ProbabilityTree.fit(residents).root["old"][None]
    assert (node.column, sum(node.counts)) == ("pay", compute_match_mask(residents, {"age": "old", "town": None}).sum())
    with pytest.raises(KeyError):
        node[0]


@pytest.mark.parametrize(
    "given",
    [{}, {"pay": 3}, {"owns": True, "town": ["Bay", None]}, {"score": None, "age": "old"}, {"town": "Nowhere"}],
)
def test_count_and_probability_match_a_row_mask(residents, given):
    tree = ProbabilityTree.fit(residents)
    assert tree.count(given) == compute_match_mask(residents, given).sum()
    assert tree.probability(given) == compute_match_mask(residents, given).mean()


def test_condition_values_are_cast_to_the_column_type(residents, all_types_table):
    tree = ProbabilityTree.fit(residents)
    assert tree.count({"score": 0.7}) == tree.count({"score": "0.7"}) == (residents.score > 0.6).sum()
    assert tree.count({"owns": "true"}) == residents.owns.sum()
    assert ProbabilityTree.fit(all_types_table).count({"time": "1999-01-01", "big": 0}) == 1
    with pytest.raises(InputError, match="pay"):
        tree.count({"pay": "lots"})
    with pytest.raises(InputError, match="closest: 'town'"):
        tree.count({"Towns": "Ash"})


def test_missing_value_representations_and_signed_zeros_are_unified():
    root = ProbabilityTree.fit(pd.DataFrame({"a": pd.Series(["a", None, pd.NA, np.nan], dtype=object)})).root
    assert (root.values, root.counts) == ([None, "a"], [3, 1])
    assert ProbabilityTree.fit({"a": [0.0, -0.0]}).root.counts == [2]


def test_ties_follow_category_order_with_missing_last():
    frame = pd.DataFrame({"a": pd.Categorical([None, "a", "z"], ["z", "unused", "a"])})
    assert ProbabilityTree.fit(frame).root.values == ["z", "a", None]


@pytest.mark.parametrize("n", [0, 2, 200])
def test_samples_are_source_rows_in_source_dtypes(all_types_table, n):
    sample = ProbabilityTree.fit(all_types_table).sample(n, seed=0)
    assert len(sample) == n
    pd.testing.assert_frame_equal(sample, all_types_table.iloc[sample["id"]].reset_index(drop=True), check_exact=True)


def test_sampling_error_scales_with_inverse_square_root_of_sample_size(residents):
    tree, expected = ProbabilityTree.fit(residents), residents.pay.value_counts(normalize=True)

    def measure_error(n):
        frequencies = [tree.sample(n, seed=seed).pay.value_counts(normalize=True) for seed in range(20)]
        return np.mean([(observed - expected).abs().sum() for observed in frequencies])

    assert 7 < measure_error(500) / measure_error(50_000) < 14


def test_conditioning_on_a_later_column_affects_earlier_columns(residents):
    given = {"owns": True, "score": [0.5, None]}
    sample = ProbabilityTree.fit(residents).sample(50_000, seed=0, given=given)
    assert compute_match_mask(sample, given).all()
    expected = residents[compute_match_mask(residents, given)].age.value_counts(normalize=True)
    assert (sample.age.value_counts(normalize=True) - expected).abs().max() < 0.01


@pytest.mark.parametrize("min_count", [1, 20])
def test_impossible_condition_raises_before_sampling(residents, min_count):
    tree = ProbabilityTree.fit(residents, min_count=min_count)
    with pytest.raises(InputError, match="never occur together"):
        tree.batches(10**12, given={"pay": 0, "owns": True})
    with pytest.raises(InputError, match="'town' has no such value"):
        tree.sample(1, given={"town": "Nowhere"})


@pytest.mark.parametrize("min_count", [1, 20])
def test_sampled_rows_depend_only_on_the_seed(residents, min_count):
    tree = ProbabilityTree.fit(residents, min_count=min_count)
    state = np.random.get_state()[1].copy()
    sample = tree.sample(140_001, seed=3)
    assert sample.equals(pd.concat(tree.batches(140_001, seed=3), ignore_index=True))
    assert sample[:7].equals(tree.sample(7, seed=3))
    assert not tree.sample(100).equals(tree.sample(100))
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize("min_count", [1, 20])
def test_file_is_independent_of_row_order_and_chunking(residents, tmp_path, min_count):
    shuffled = residents.sample(frac=1, random_state=0)
    ProbabilityTree.fit(residents, min_count=min_count).save(tmp_path / "a")
    ProbabilityTree.fit(iter([shuffled[:3], shuffled[3:]]), min_count=min_count).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("min_count", [1, 5])
def test_a_thousand_columns_need_no_recursion(tmp_path, min_count):
    table = np.tile(np.random.default_rng(0).integers(0, 2, (2, 1100)), (6, 1))[1:]
    ProbabilityTree.fit(table, columns=range(1100), min_count=min_count).save(tmp_path / "wide.ptree")
    tree = ProbabilityTree.load(tmp_path / "wide.ptree")
    assert tree.max_record()[0] == tree.mode()[0] == table[0].tolist()
    assert np.prod(tree.oracle(table[1])) == pytest.approx(5 / 11)
    assert tree.sample(3).shape == (3, 1100)
    assert len(tree.text(limit=5000).splitlines()) == len(tree.to_networkx()) > 2000


def test_columns_select_and_order_the_levels(residents):
    assert ProbabilityTree.fit(residents, columns=["pay", "age"]).sample(1).columns.tolist() == ["pay", "age"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": []}, "at least one column"),
        ({"columns": ["age", "age"]}, "twice"),
        ({"columns": ["aeg"]}, "no column"),
        ({"min_count": 0}, "min_count must be an integer >= 1, got 0"),
        ({"min_count": 2.5}, "min_count must be an integer >= 1, got 2.5"),
        ({"min_count": 9999}, "only 1,500 rows"),
        ({"bins": 0}, "bins must be"),
        ({"bins": {"town": 3}}, "only numeric columns"),
        ({"bins": {"pay": [3, 1]}}, "increasing"),
        ({"bins": {"pay": [0, 9]}}, "outside its bins"),
        ({"bins": {"pay": 2}, "columns": ["age"]}, "not in columns"),
    ],
)
def test_invalid_options_raise_descriptive_errors(residents, options, message):
    with pytest.raises(InputError, match=message):
        ProbabilityTree.fit(residents, **options)


def test_empty_table_and_negative_sample_size_raise(residents):
    with pytest.raises(InputError, match="at least one row"):
        ProbabilityTree.fit(residents[:0])
    with pytest.raises(InputError, match="n must be"):
        ProbabilityTree.fit(residents).sample(-1)
