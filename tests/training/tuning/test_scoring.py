import numpy as np
import pytest
from sklearn.metrics import get_scorer

from bpformat.training.labels import EncodedLabels
from bpformat.training.tuning.scoring import Scorer, choose_default_scoring


@pytest.mark.parametrize(
    ("name", "class_count"), [("accuracy", 4), ("balanced_accuracy", 4), ("roc_auc", 2), ("roc_auc_ovr", 4), ("r2", 0)]
)
def test_own_score_equals_that_of_scikit_learn(name, class_count):
    rng = np.random.default_rng(0)
    if class_count:
        labels = EncodedLabels(rng.integers(class_count, size=(200, 1)), [list(range(class_count))])
        predictions = rng.multinomial(10, np.ones(class_count) / class_count, 200) / 10  # With ties, as votes have.
    else:
        labels, predictions = EncodedLabels(rng.normal(size=(200, 1)), []), rng.normal(size=(200, 1))
    expected = Scorer(get_scorer(name), labels.task)(labels, predictions)
    assert Scorer(name, labels.task)(labels, predictions) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([700, 300], "accuracy"), ([980, 20], "roc_auc"), ([500, 480, 20], "roc_auc_ovr"), ([500, 499, 1], "accuracy")],
)
def test_default_scoring_sees_a_rare_class(counts, expected):
    classes = list(range(len(counts)))
    assert choose_default_scoring(EncodedLabels(np.repeat(classes, counts)[:, None], [classes])) == expected
