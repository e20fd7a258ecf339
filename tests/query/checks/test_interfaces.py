"""The command line, shards and Dask give the results of one file."""

import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main
from tests.query.checks.samples import make_table, write_dataset
from tests.shards.samples import assert_equal, split_table


def run_checks(dataset, table):
    return [
        dataset.measure_drift(table),
        dataset.score_outliers(table),
        dataset.score_outliers(),
        dataset.find_label_errors(),
    ]


def test_commands_write_the_results_of_the_methods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new = make_table(200, 1).assign(age=999)
    new.to_parquet("new.parquet")
    drift, new_scores, stored_scores, errors = run_checks(write_dataset(make_table(200), tmp_path / "a"), new)
    for command, expected in {
        "measure-drift a new.parquet": drift.reset_index(),
        "score-outliers a new.parquet": pd.DataFrame({"row": range(200), "score": new_scores}),
        "score-outliers a": pd.DataFrame({"id": range(200), "score": stored_scores}),
        "find-label-errors a": errors,
    }.items():
        assert main([*command.split(), "-o", "output.csv", "--overwrite"]) == 0
        pd.testing.assert_frame_equal(pd.read_csv("output.csv"), expected)


def test_shards_agree_with_one_file_locally_and_on_dask(tmp_path):
    distributed = pytest.importorskip("distributed")
    table, new = make_table(240), make_table(200, 1).assign(age=999)
    single_file, paths = write_dataset(table, tmp_path / "a", "codes"), []
    for index, partition in enumerate(split_table(table, [100])):
        write_dataset(partition, tmp_path / f"{index}", "codes", forest=single_file.forest).close()
        paths.append(tmp_path / f"{index}.stripped")
    expected = run_checks(single_file, new)
    assert_equal(run_checks(bp.open(paths), new), expected)
    addresses = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.Client(processes=False, protocol="tcp://", n_workers=1, **addresses) as client:
        assert_equal(run_checks(bp.open(paths, client=client), new), expected)
