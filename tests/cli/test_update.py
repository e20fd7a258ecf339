import argparse
from pathlib import Path

import pytest

from bpformat import cli
from bpformat.cli import update
from tests.api.update_samples import make_table, read_state, write_file


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    update.register_commands(parser.add_subparsers())

    def run_cli(command, status=0):
        assert cli.run_command(parser, command.split()) == status
        return capsys.readouterr().err

    return run_cli


def test_append_delete_and_compact_update_file(run_cli):
    write_file("t", make_table(5))
    make_table(3, y="new").rename(columns={"y": "z"}).to_csv("more.csv", index=False)
    assert "ids 5 to 7" in run_cli("append t more.csv -t z")
    Path("ids.txt").write_text("1\n\n6\n")
    assert "5 rows" in run_cli("delete t 0 --ids-from ids.txt")
    run_cli("compact t")
    ids, labels, _ = read_state("t")
    assert (ids, labels[3:]) == ([2, 3, 4, 5, 7], ["new", "new"])


def test_delete_does_not_parse_text_ids(run_cli):
    write_file("t", make_table(3, key=["007", "7", "a,b"]), id="key")
    run_cli("delete t 007 a,b")
    assert read_state("t")[0] == ["7"]


@pytest.mark.parametrize(
    ("command", "message"),
    [("delete t 1 9", "no id 9"), ("delete t x", "'x'"), ("delete t", "No ids"), ("compact none", "No such file")],
)
def test_invalid_input_prints_one_line_error_and_changes_nothing(run_cli, command, message):
    before = read_state(write_file("t", make_table(5)))
    (error_line,) = run_cli(command, 1).splitlines()
    assert message in error_line and read_state("t") == before
