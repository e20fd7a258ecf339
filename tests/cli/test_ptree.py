import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bpformat.cli import main
from bpformat.probability.tree import ProbabilityTree


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "town": rng.choice(np.array(["Ash", "Bay, East", None]), 300).tolist(),
            "age": rng.integers(1, 90, 300),
            "owns": rng.random(300) < 0.5,
        }
    )
    frame.to_csv("people.csv", index=False)
    return frame


@pytest.fixture
def run_ptree(capsys):
    def run_ptree(command, *extra_arguments, status=0):
        assert main(["ptree", *command.split(), *extra_arguments]) == status
        return capsys.readouterr()

    return run_ptree


def test_fit_and_sample_match_api(table, run_ptree):
    assert "resampling" in run_ptree("fit people.csv -o t.ptree").err
    actual = pd.read_csv(io.StringIO(run_ptree("sample t.ptree -n 50 --seed 4").out))
    pd.testing.assert_frame_equal(actual, ProbabilityTree.fit(table).sample(50, seed=4))


def test_sample_satisfies_condition_and_reports_support(table, run_ptree):
    run_ptree("fit people.csv -o t.ptree")
    stderr = run_ptree("sample t.ptree -n 200 -o rows.parquet --given owns=true town= --given", "town=Bay, East").err
    sample = pd.read_parquet("rows.parquet")
    assert sample.owns.all() and set(sample.town.fillna("none")) == {"none", "Bay, East"}
    assert stderr.startswith(f"{(table.owns & (table.town != 'Ash')).sum()} of 300 training rows")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_binned_sample_can_be_written_and_compared(table, run_ptree, suffix):
    run_ptree("fit people.csv -o t.ptree --columns age,t* --bins age=0,18,120 --min-count 20")
    run_ptree(f"sample t.ptree -n 400 --seed 0 -o rows.{suffix}")
    tree = ProbabilityTree.load("t.ptree")
    assert (tree.columns, tree.root.values) == (["age", "town"], [pd.Interval(18, 120), pd.Interval(0, 18)])
    expected = tree.compare(table, tree.sample(400, seed=0))
    assert run_ptree(f"compare t.ptree people.csv --sample rows.{suffix}").out == f"{expected}\n"


def test_show_and_draw_render_tree(table, run_ptree):
    run_ptree("fit people.csv -o t.ptree --bins 2")
    assert run_ptree("show t.ptree --depth 2").out == ProbabilityTree.fit(table, bins=2).text(depth=2) + "\n"
    run_ptree("draw t.ptree -o t.pdf --depth 2")
    run_ptree("compare t.ptree people.csv -o report.pdf")
    assert Path("t.pdf").read_bytes()[:4] == Path("report.pdf").read_bytes()[:4] == b"%PDF"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit people.csv -o t.ptree", "--overwrite"),
        ("fit people.csv -o u.ptree --bins age=x", "Expected a number"),
        ("fit people.csv -o u.ptree --bins age=2.5", "must be a count"),
        ("sample t.ptree -n 5 --given age=999 -o u.csv", "no such value"),
        ("sample t.ptree -n 5 --given age", "NAME=VALUE"),
        ("show people.csv", "not a probability tree"),
    ],
)
def test_invalid_input_prints_one_line_error_and_writes_nothing(table, run_ptree, command, message):
    run_ptree("fit people.csv -o t.ptree")
    out, err = run_ptree(command, status=1)
    assert message in err and err.count("\n") == 1 and not out and not list(Path().glob("u.*"))


def test_table_to_ptree_script_builds_tree(table):
    script = Path(__file__).parents[2] / "tools" / "table_to_ptree.py"
    subprocess.run([sys.executable, script, "people.csv", "-o", "t.ptree"], check=True)
    assert ProbabilityTree.load("t.ptree").rows == 300
