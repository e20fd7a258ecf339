import importlib.metadata
import io
import json
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main


@pytest.fixture
def run_cli(capsys, table, new_rows, mapped_path, tmp_path, monkeypatch):
    """Return a function that runs a command in a directory with table.csv, rows.csv and file, and captures output."""
    monkeypatch.chdir(tmp_path)
    table.to_csv("table.csv", index=False)
    new_rows.to_csv("rows.csv", index=False)
    (tmp_path / "file").write_bytes(mapped_path.read_bytes())

    def run_cli(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()

    return run_cli


def parse_csv_output(captured):
    return pd.read_csv(io.StringIO(captured.out))


def test_compress_warns_of_loss_and_predict_matches_api(run_cli, new_rows):
    stderr = run_cli("compress table.csv -t label --metadata source=tests").err
    assert all(expected_text in stderr for expected_text in ("classification", "lossy", "not anonymous"))
    actual, dataset = (
        parse_csv_output(run_cli("predict table.bitpaths rows.csv --proba --carry count -k 5")),
        bp.open("file"),
    )
    assert list(actual) == ["row", "count", "prediction", "proba_low", "proba_mid", "proba_top"]
    assert actual["prediction"].tolist() == dataset.predict(new_rows, 5).tolist()
    assert (actual["row"].tolist(), actual["count"].tolist()) == (list(range(200)), new_rows["count"].tolist())
    np.testing.assert_allclose(actual.filter(like="proba"), dataset.predict_proba(new_rows, 5))


def test_target_glob_selects_multiple_targets_with_quantiles(run_cli, table):
    table.assign(y1=table["count"] / 3, y2=table["count"] * 1.5).to_parquet("two.parquet")
    run_cli("compress two.parquet -t y* --drop label,day")
    actual = parse_csv_output(run_cli("predict two.bitpaths rows.csv --quantiles 0.1,0.9"))
    assert list(actual)[:4] == ["row", "y1_prediction", "y2_prediction", "y1_quantile_0.1"]
    np.testing.assert_allclose(
        actual.iloc[:, -2:], bp.open("two.bitpaths").predict_quantiles("rows.csv", [0.1, 0.9])[1]
    )


def test_neighbors_matches_api(run_cli, new_rows):
    dataset = bp.open("file")
    actual = parse_csv_output(
        run_cli("neighbors file rows.csv -k 3 --metric leaf --where label=top,mid --where id>=100")
    )
    where = (dataset.labels != "low") & (dataset.ids >= 100)
    pd.testing.assert_frame_equal(actual, dataset.precedents(new_rows, 3, metric="leaf", where=where))
    within_radius = parse_csv_output(run_cli("neighbors file rows.csv --radius 10"))
    assert within_radius["id"].tolist() == np.concatenate(dataset.radius_neighbors(new_rows, 10)[1]).tolist()
    assert (
        parse_csv_output(run_cli("neighbors file -k 2"))["id"].tolist()
        == dataset.kneighbors_graph(k=2).indices.tolist()
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "feather", "xlsx"])
def test_decoded_table_encodes_to_same_codes(run_cli, suffix):
    run_cli("convert file small")
    run_cli(f"decode small -o out.{suffix}")
    np.testing.assert_array_equal(bp.open("file").encode(f"out.{suffix}"), bp.open("file").codes())


def test_decode_prints_bounds_and_rules(run_cli):
    assert len(parse_csv_output(run_cli("decode file --ids 3,4 --bounds"))) == 10
    assert parse_csv_output(run_cli("decode file --ids 3 --explain"))["rule"][0] == bp.open("file").explain(3).replace(
        "\n", " "
    )


def test_xlsx_output_preserves_text(run_cli, new_rows):
    notes = ["=1+1", "{=A1}", "007", "http://a.example"]
    new_rows[:4].assign(note=notes, key=2**60 + 1).to_parquet("notes.parquet")
    run_cli("predict file notes.parquet --carry note key -o out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["B"][1:]] == [(note, "s") for note in notes]
    assert sheet["C2"].value == str(2**60 + 1)


def test_info_accounts_for_every_byte(run_cli):
    info = json.loads(run_cli("info file --json --columns").out)
    assert sum(info["parts"].values()) == info["bytes"] == bp.open("file").info()["bytes"]
    assert (info["paper_ratio"], info["columns"]["flag"]["bounded"]) == (0.4, 0)
    assert all(
        expected_text in run_cli("info file --columns").out
        for expected_text in ("0.4x by the paper", "size      total", "pinned")
    )
    assert run_cli("verify file").out == "file: ok\n"


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("compress table.csv -t lable -o new", "closest: 'label'"),
        ("compress table.csv -t label -o file", "--overwrite"),
        ("compress nowhere.csv", "nowhere.csv"),
        ("predict rows.csv file", "rows.csv"),
        ("predict file rows.csv --where age=3", "id, label"),
        ("predict file rows.csv -o out.doc", ".parquet"),
        ("predict file rows.csv -o file --overwrite", "is an input and must not be replaced"),
        ("verify table.csv", "table.csv"),
    ],
)
def test_invalid_input_prints_one_line_error(run_cli, command, expected_text):
    captured = run_cli(command, status=1)
    assert (captured.out, captured.err.count("\n")) == ("", 1)
    assert expected_text in captured.err


@pytest.mark.parametrize("command", ["--help", "info {}"])
def test_help_and_info_import_no_heavy_dependency(mapped_path, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "bpformat", *command.format(mapped_path).split()]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "bpformat.cli" in imported
    assert not imported & {"numba", "pandas", "pyarrow", "sklearn"}


def test_version_flag_prints_package_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"bpformat {bp.__version__}\n"


def test_version_attribute_matches_distribution_metadata():
    assert bp.__version__ == importlib.metadata.version("bpformat")


def test_demo_restores_and_predicts_digits(run_cli):
    output = run_cli("demo").out
    accuracies = [float(line.split()[-1][:-1]) for line in output.splitlines() if "accuracy" in line]
    assert accuracies == [accuracies[0]] * 2
    assert accuracies[0] > 90
    assert "all 87,555 cells equal" in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict file rows.csv -o rows.csv --overwrite", "is an input and must not be replaced"),
        ("ptree fit rows.csv -o rows.csv --overwrite", "is an input and must not be replaced"),
        ("convert file rows.csv --overwrite", "has the suffix of a table format"),
        ("predict file file", "not a table"),
    ],
)
def test_table_and_compressed_file_are_not_interchangeable(run_cli, tmp_path, command, message):
    before = (tmp_path / "rows.csv").read_bytes()
    assert message in run_cli(command, 1).err
    assert (tmp_path / "rows.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("condition", "ids"),
    [("size>S", [1, 2]), ("size<=M", [0, 1]), ("n>1.5", [1, 2]), ("n<300", [0, 1, 2]), ("n<>2", [0, 2])],
)
def test_where_compares_in_column_order(run_cli, condition, ids):
    sizes = pd.Categorical(list("SML"), list("SML"), ordered=True)
    table = pd.DataFrame({"x": [0.1, 0.2, 0.3], "size": sizes, "n": np.int8([1, 2, 3])})
    bp.compress(table, "sizes", keep=["size", "n"])
    table[:1].to_csv("one.csv", index=False)
    assert sorted(parse_csv_output(run_cli(f"neighbors sizes one.csv --where {condition}"))["id"]) == ids
    assert "not one of its categories" in run_cli("neighbors sizes one.csv --where size>XL", 1).err
