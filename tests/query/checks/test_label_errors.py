import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import bpformat as bp
from bpformat.query.checks import label_errors
from tests.query.checks.samples import compute_risk, make_table, write_dataset

ROW_COUNT = 1000
WRONG_IDS = np.arange(7, ROW_COUNT, 33)


def make_flipped_table():
    table = make_table(ROW_COUNT)
    table.loc[WRONG_IDS, "label"] = table["label"].map({"good": "bad", "bad": "good"})
    return table


def measure_precision(frame):
    return average_precision_score(frame["id"].isin(WRONG_IDS), frame["score"])


@pytest.mark.parametrize("source", ["codes", "statistics", "exact values"])
def test_flipped_labels_rank_first(tmp_path, source):
    table = make_flipped_table()
    frame = write_dataset(table, tmp_path / "a", source).find_label_errors()
    assert frame.columns.tolist() == ["id", "label", "predicted", "score"]
    assert frame["score"].is_monotonic_decreasing
    assert frame["score"].between(0, 1).all()
    assert frame.sort_values("id")["label"].tolist() == table["label"].tolist()
    flipped = frame[frame["id"].isin(WRONG_IDS)][:10]
    assert flipped["predicted"].tolist() == make_table(ROW_COUNT)["label"][flipped["id"]].tolist()
    assert measure_precision(frame) > 0.7


def test_rows_outside_the_training_sample_are_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(label_errors, "_MAX_TRAINING_ROWS", 600)
    frame = write_dataset(make_flipped_table(), tmp_path / "a").find_label_errors()
    assert len(frame) == ROW_COUNT
    assert measure_precision(frame) > 0.7


@pytest.mark.parametrize("error", [5, 1e6])
def test_wrong_regression_labels_rank_first(tmp_path, error):
    table = make_table(ROW_COUNT).assign(label=compute_risk)
    expected = table["label"].copy()
    table.loc[WRONG_IDS, "label"] += error
    frame = write_dataset(table, tmp_path / "a").find_label_errors()
    assert set(frame["id"][: len(WRONG_IDS)]) == set(WRONG_IDS)
    assert np.median(abs(frame["predicted"] - expected[frame["id"]].to_numpy())) < 0.6


def test_each_target_has_its_rows_and_unlabeled_rows_have_none(tmp_path):
    table = make_flipped_table().assign(
        is_old=lambda table: table["age"] > 50, key=lambda table: "k" + table.index.astype(str)
    )
    table.loc[0, "label"], table.loc[1, "is_old"] = None, not table.loc[1, "is_old"]
    dataset = write_dataset(table, tmp_path / "a", target=["label", "is_old"], id="key", missing_labels="keep")
    frame = dataset.find_label_errors()
    assert frame["target"].value_counts().to_dict() == {"label": ROW_COUNT - 1, "is_old": ROW_COUNT - 1}
    assert "k0" not in set(frame["id"])
    assert frame[frame["target"] == "is_old"].iloc[0, :2].tolist() == ["k1", table.loc[1, "is_old"]]


def test_many_classes_use_votes(tmp_path):
    values = np.arange(2100) // 30
    labels = [f"class {value}" for value in values]
    labels[5], labels[6] = "class 69", None
    dataset = bp.compress({"x": values + 0.5, "y": labels}, tmp_path / "a", target="y", missing_labels="keep", depth=16)
    frame = dataset.find_label_errors()
    assert len(frame) == 2099
    assert frame.loc[0, ["id", "label", "predicted"]].tolist() == [5, "class 69", "class 0"]


def test_file_without_enough_labels_is_rejected(tmp_path):
    with pytest.raises(bp.InputError, match="no labels"):
        write_dataset(make_table(20), tmp_path / "a", target=None).find_label_errors()
    with pytest.raises(bp.InputError, match="at least 10 labeled rows, got 9"):
        write_dataset(make_table(9), tmp_path / "b").find_label_errors()
