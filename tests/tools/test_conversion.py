import datetime
import pickle
import runpy
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import bpformat as bp

TOOLS = Path(__file__).parents[2] / "tools"
FEATURES = ["x", "y"]


@pytest.fixture
def run_script(monkeypatch, capsys):
    monkeypatch.syspath_prepend(TOOLS)

    def run_script(command, status=0):
        name, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(TOOLS / f"{name}.py"), run_name="__main__")
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured.err if status else captured.out

    return run_script


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = np.random.default_rng(0).normal(size=(2, 80)).round(2)
    frame = pd.DataFrame({"x": x, "y": y, "label": np.where(x > y, "né", "no")})
    frame.to_csv("t.csv", index=False)
    bp.compress("t.csv", "a.bitpaths", target="label", trees=3).close()
    return frame


@pytest.mark.parametrize("name", sorted(path.stem for path in TOOLS.glob("*bitpaths*.py")))
def test_every_script_prints_help(run_script, name):
    assert "--overwrite" in run_script(f"{name} --help")


def test_model_script_help_warns_that_pickle_runs_code(run_script):
    assert "runs the code" in " ".join(run_script("model_to_bitpaths --help").split())


def test_table_script_matches_compress(run_script):
    run_script("table_to_bitpaths t.csv -t label --trees 3 -o b.bitpaths")
    assert Path("b.bitpaths").read_bytes() == Path("a.bitpaths").read_bytes()


@pytest.mark.parametrize("layout", ["hdf5", "ercp"])
def test_layout_round_trip_preserves_bytes(run_script, layout):
    run_script(f"bitpaths_to_{layout} a.bitpaths converted")
    assert bp.open("converted").info()["layout"] == layout
    run_script(f"{layout}_to_bitpaths converted restored")
    assert Path("restored").read_bytes() == Path("a.bitpaths").read_bytes()
    run_script(f"{layout}_to_bitpaths converted restored --layout archive --overwrite")
    assert bp.open("restored").info()["layout"] == "archive"


@pytest.mark.parametrize("name", ["m.joblib", "m.pkl", "m.json", "m.ubj", "m.txt"])
def test_saved_model_gives_codes_of_in_memory_model(run_script, frame, name):
    features, labels = frame[FEATURES], frame["label"] == "no"
    if name == "m.txt":
        model = (
            pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(features, labels)
        )
        model.booster_.save_model(name)
    elif name in ("m.json", "m.ubj"):
        model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1).fit(features, labels)
        model.save_model(name)
    else:
        model = RandomForestClassifier(3, random_state=0).fit(features, labels)
        with Path(name).open("wb") as file:
            (joblib if name == "m.joblib" else pickle).dump(model, file)
    run_script(f"model_to_bitpaths {name} t.csv -t label -o saved.bitpaths")
    expected = bp.compress(frame, "expected.bitpaths", target="label", forest=model)
    assert np.array_equal(bp.open("saved.bitpaths").codes(), expected.codes())


def test_npz_contains_codes_ids_and_labels_without_pickle(run_script, frame):
    run_script("bitpaths_to_npz a.bitpaths a.npz")
    with np.load("a.npz", allow_pickle=False) as arrays:
        assert np.array_equal(arrays["codes"], bp.open("a.bitpaths").codes())
        assert (arrays["ids"].tolist(), arrays["labels"].tolist()) == (list(range(80)), frame["label"].tolist())


def test_npz_needs_no_pickle_for_times_or_multiple_targets(run_script, frame):
    frame["key"] = pd.date_range("2020-01-01", periods=80, tz="Asia/Tokyo")
    frame["hour"] = [datetime.time(1), datetime.time(2)] * 40
    bp.compress(frame, "b.bitpaths", target=["label", "hour"], id="key", task="classification", trees=2)
    run_script("bitpaths_to_npz b.bitpaths b.npz")
    with np.load("b.npz", allow_pickle=False) as arrays:
        assert arrays["ids"][0] == np.datetime64("2019-12-31T15")
        assert (arrays["labels_hour"][1], arrays["labels_label"][0]) == (np.timedelta64(2, "h"), frame["label"][0])


def test_parquet_contains_every_column_under_unique_name(run_script, frame):
    dataset = bp.compress(frame.assign(code=frame["x"]), "b.bitpaths", target="label", keep="code", trees=3)
    run_script("bitpaths_to_parquet b.bitpaths b.parquet")
    actual = pd.read_parquet("b.parquet")
    assert list(actual) == ["id", "label", "code", "code_"]
    assert b"".join(actual["code_"]) == dataset.codes().tobytes()
    assert (actual["label"].tolist(), actual["code"].tolist()) == (frame["label"].tolist(), frame["x"].tolist())


@pytest.mark.parametrize(
    ("command", "status", "expected_text"),
    [
        ("bitpaths_to_hdf5 absent a.h5", 1, "absent: No such file"),
        ("bitpaths_to_ercp a.bitpaths", 2, "required: FILE"),
        ("bitpaths_to_npz a.bitpaths t.csv", 1, "--overwrite"),
        ("bitpaths_to_parquet a.bitpaths a.bitpaths --overwrite", 1, "is the source"),
        ("model_to_bitpaths t.csv t.csv -o b", 1, "has an unknown suffix"),
        ("model_to_bitpaths bad.pkl t.csv -o b", 1, "bad.pkl cannot be loaded"),
        ("model_to_bitpaths bad.pkl t.csv -o b --forest extra", 1, "omit --forest"),
    ],
)
def test_invalid_input_prints_one_line_error_and_changes_no_file(run_script, command, status, expected_text):
    Path("bad.pkl").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    message = run_script(command, status)
    assert expected_text in message and message.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
