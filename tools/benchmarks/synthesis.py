"""Synthetic tables from generalizing probability trees, compared with python-synthpop.

Each method is fitted on half of a table, and samples as many rows. The other half is the holdout.

The peer is skipped unless it is installed. Its dependencies would downgrade pandas, so install it with
`pip install --no-deps python-synthpop copulas plotly narwhals`.
"""

import importlib.util
import sys
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import train_test_split

import bpformat as bp
from benchmarks import measure_min_seconds, print_header, print_row, time_call

IS_SLOW = True
MIN_COUNT = 20


def run_benchmark(context):
    import lightgbm

    methods = {"bpformat": run_probability_tree, "python-synthpop": run_synthpop}
    if importlib.util.find_spec("synthpop") is None:
        print("(python-synthpop is not installed)", file=sys.stderr)
        del methods["python-synthpop"]
    options = {"n_jobs": context.threads, "verbose": -1}
    print_header(
        *("Table", "Method", "Score, real", "Score, sample", "Discriminator AUC", "DCR share"),
        *("Fit, s", "Fit / LightGBM", "Sample, s"),
    )
    for name, table in context.iter_tables("adult", "california_housing", "diamonds"):
        train, holdout = train_test_split(table, test_size=0.5, random_state=0)
        is_classification = table["target"].dtype == "category"
        model = (lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor)(**options)
        lightgbm_seconds = measure_min_seconds(partial(model.fit, train.drop(columns="target"), train["target"]))
        tree = bp.ProbabilityTree.fit(train, min_count=MIN_COUNT)
        for method, run_method in methods.items():
            fit_seconds, sample_seconds, sample = run_method(train)
            sample = sample.astype(train.select_dtypes("category").dtypes.to_dict())
            print_row(
                name,
                method,
                *(f"{score_model(model, rows, holdout):.4f}" for rows in (train, sample)),
                score_discriminator(lightgbm.LGBMClassifier(**options), holdout, sample),
                tree.compare(train, sample, holdout=holdout).dcr_share,
                fit_seconds,
                fit_seconds / lightgbm_seconds,
                sample_seconds,
            )


def run_probability_tree(train):
    """Return the seconds to fit, the seconds to sample, and the sample."""
    fit_tree = partial(bp.ProbabilityTree.fit, train, min_count=MIN_COUNT)
    draw_sample = partial(fit_tree().sample, len(train), seed=0)
    return *measure_min_seconds(fit_tree, draw_sample), draw_sample()


def run_synthpop(train):
    """Use the CART method with its defaults. It takes only numbers, so categories are passed as their codes."""
    from synthpop import CARTMethod

    dtypes = train.select_dtypes("category").dtypes.to_dict()
    model = CARTMethod({name: "categorical" if name in dtypes else "numerical" for name in train}, random_state=0)
    np.random.seed(0)
    fit_seconds, _ = time_call(model.fit, train.assign(**{name: train[name].cat.codes for name in dtypes}))
    draw_sample = partial(model.sample, len(train))
    sample = draw_sample().infer_objects()
    sample = sample.assign(**{name: pd.Categorical.from_codes(sample[name], dtype=dtypes[name]) for name in dtypes})
    return fit_seconds, measure_min_seconds(draw_sample), sample


def score_model(model, train, holdout):
    """Return the AUC for a binary target, and R² for a numeric one."""
    features, labels = holdout.drop(columns="target"), holdout["target"]
    model.fit(train.drop(columns="target"), train["target"])
    if labels.dtype == "category":
        return roc_auc_score(labels == model.classes_[1], model.predict_proba(features)[:, 1])
    return r2_score(labels, model.predict(features))


def score_discriminator(classifier, holdout, sample):
    rows = pd.concat([holdout, sample], ignore_index=True)
    is_sampled = rows.index >= len(holdout)
    train_rows, test_rows, train_labels, test_labels = train_test_split(rows, is_sampled, test_size=0.3, random_state=0)
    return roc_auc_score(test_labels, classifier.fit(train_rows, train_labels).predict_proba(test_rows)[:, 1])
