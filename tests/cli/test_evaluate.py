import argparse
import io

import pandas as pd
import pytest

from bpformat.cli import evaluate


def run_evaluate(*arguments):
    parser = argparse.ArgumentParser()
    evaluate.register_commands(parser.add_subparsers())
    options = parser.parse_args(["evaluate", *map(str, arguments)])
    options.handler(options)


def test_evaluate_prints_each_method_and_plots_curve(table, tmp_path, capfd):
    table[:400].to_csv(tmp_path / "table.csv", index=False)
    run_evaluate(tmp_path / "table.csv", "-t", "label", "--folds", 2, "--trees", 5, "--plot", tmp_path / "curve.png")
    scores = pd.read_csv(io.StringIO(capfd.readouterr().out), index_col="method")
    assert scores["score"]["bitpaths"] > scores["score"]["baseline"] + 0.2
    assert scores["archive_bytes"]["bitpaths"] < scores["mapped_bytes"]["bitpaths"]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_existing_output_is_rejected_before_table_is_read(tmp_path):
    (tmp_path / "curve.png").touch()
    with pytest.raises(FileExistsError):
        run_evaluate(tmp_path / "absent.csv", "-t", "label", "--plot", tmp_path / "curve.png")
