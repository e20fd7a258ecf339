"""The order of the levels, the pruning of contexts, and their measurement against a holdout."""

import numpy as np
import pandas as pd
import pytest

from bpformat import InputError
from bpformat.cli import main
from bpformat.probability.ordering import MAX_COMPARED_COLUMNS
from bpformat.probability.tree import ProbabilityTree


def make_table(seed, row_count=1500):
    rng = np.random.default_rng(seed)
    is_member, noise = rng.random(row_count) < 0.5, rng.normal(size=(3, row_count))
    size = (noise[0] + 2 * is_member).round(2)
    return pd.DataFrame({"copy": size + noise[1] / 100, "noise": noise[2], "size": size, "member": is_member})


def test_levels_follow_dependencies_and_samples_keep_the_table_order(tmp_path):
    table = make_table(0)
    ProbabilityTree.fit(table, min_count=20).save(tmp_path / "t.ptree")
    tree = ProbabilityTree.load(tmp_path / "t.ptree")
    assert tree.columns == ["member", "size", "noise", "copy"]
    sample = tree.sample(3000, seed=0)
    assert list(sample) == list(tree.compare(table, sample).one_column.index) == list(table)
    assert (sample.corr() - table.corr()).abs().max(axis=None) < 0.06
    assert ProbabilityTree.fit(table, columns=list(table), min_count=20).columns == list(table)


def test_wide_table_is_ordered_by_cardinality():
    table = np.arange(60)[:, None] % np.r_[3, np.full(MAX_COMPARED_COLUMNS, 2)]
    assert ProbabilityTree.fit(table, min_count=20).columns == [*range(1, MAX_COMPARED_COLUMNS + 1), 0]


def test_independent_columns_are_not_memorized():
    table, holdout = np.random.default_rng(0).normal(size=(2, 1000, 4))
    tree = ProbabilityTree.fit(table, min_count=20)
    assert sum(tree.root.subtrees[0].counts) == 1000
    report = tree.compare(table, tree.sample(1000, seed=0), holdout=holdout)
    assert report.dcr_share < 0.56 and report.discriminator_auc < 0.58


def test_holdout_measures_detect_copies_and_broken_dependencies():
    table, holdout, fresh = (make_table(seed, 500) for seed in range(3))
    tree = ProbabilityTree.fit(table, min_count=20)
    samples = fresh, table, fresh.assign(size=fresh["size"].to_numpy()[::-1])
    ideal, copied, broken = (tree.compare(table, sample, holdout=holdout) for sample in samples)
    assert (ideal.discriminator_auc, ideal.dcr_share) == pytest.approx((0.5, 0.5), abs=0.07)
    assert copied.dcr_share == 1 and not copied.closest_distances["table"].any()
    assert broken.discriminator_auc > 0.9
    assert tree.compare(table, fresh).dcr_share is None
    with pytest.raises(InputError, match="holdout must have at least 10 rows"):
        tree.compare(table, fresh, holdout=holdout[:9])


def test_dcr_share_is_unbiased_for_a_small_holdout_and_for_ties(residents):
    table = make_table(0)
    report = ProbabilityTree.fit(table).compare(table, make_table(1, 800), holdout=make_table(2, 300))
    assert report.dcr_share == pytest.approx(0.5, abs=0.07)
    assert ProbabilityTree.fit(residents).compare(residents, residents[:30], holdout=residents).dcr_share == 0.5


def test_command_line_samples_ranges_and_compares_with_a_holdout(tmp_path, monkeypatch, capsys):
    def run_ptree(command):
        assert main(["ptree", *command.split()]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "holdout"]):
        make_table(seed, 300).assign(day=pd.date_range("2024-01-01", periods=300)).to_csv(f"{name}.csv", index=False)
    run_ptree("fit train.csv -o t.ptree --min-count 20 --bins day=2023-12-31,2024-06-01,2025-01-01")
    run_ptree("sample t.ptree -n 200 --seed 0 --given size>=1 size<1.5 day>2024-08-01 --no-intervals -o rows.parquet")
    sample = pd.read_parquet("rows.parquet")
    assert sample["size"].between(1, 1.49).all() and (pd.to_datetime(sample.day) > "2024-08-01").all()
    assert run_ptree("sample t.ptree -n 1 --intervals").count("]") == 4
    output = run_ptree("compare t.ptree train.csv --sample rows.parquet --holdout holdout.csv -o report.svg")
    report = ProbabilityTree.load("t.ptree").compare("train.csv", sample, holdout="holdout.csv")
    assert output == f"{report}\n" and f"{report.discriminator_auc:.3f}" in output
    assert f"DCR share {report.dcr_share:.3f}" in (tmp_path / "report-2.svg").read_text()
