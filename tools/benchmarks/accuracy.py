"""Tuned predictions at 400 bits, compared with early-stopped LightGBM on the raw table."""

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import train_test_split

import bpformat as bp
from benchmarks import find_table, print_header, print_row, time_call

IS_SLOW = True
TABLES = ("adult", "electricity", "california_housing", "diamonds", "higgs_10k", "gina_agnostic", "connect_4")
REGRESSION_TABLES = ("california_housing", "diamonds")
SPLIT_SEEDS = (1, 2, 3)
_MIN_PROBABILITY = 1e-6
_RARE_FRACTION = 0.02


def run_benchmark(context):
    print_header("Table", "Score", "LightGBM", "Log loss", "LightGBM", "Fit, s", "LightGBM")
    differences, loss_ratios = [], []
    for name, table in context.iter_tables(*TABLES):
        results = np.mean([compare(context, table, name in REGRESSION_TABLES, seed) for seed in SPLIT_SEEDS], axis=0)
        (score, loss, seconds), (peer_score, peer_loss, peer_seconds) = results
        losses = ["", ""] if name in REGRESSION_TABLES else [loss, peer_loss]
        print_row(name, f"{score:.4f}", f"{peer_score:.4f}", *losses, seconds, peer_seconds)
        differences.append(score - peer_score)
        loss_ratios.append(loss / peer_loss)
    print(f"\nScore less LightGBM's: mean {np.mean(differences):+.4f}, minimum {min(differences):+.4f}.")
    print(f"Log loss relative to LightGBM's, geometric mean: {np.exp(np.nanmean(np.log(loss_ratios))):.3f}.")
    if context.requested_tables:
        return
    if path := find_table(context.data_directory, "adult"):
        table = thin_positives(pd.read_parquet(path))
        aucs = np.mean([compare(context, table, False, seed, use_auc=True) for seed in SPLIT_SEEDS], axis=0)[:, 0]
        print(f"Adult with {_RARE_FRACTION:.0%} positives, AUC: {aucs[0]:.4f}; LightGBM {aucs[1]:.4f}.")
    if path := find_table(context.data_directory, "covertype"):
        training, test = train_test_split(pd.read_parquet(path), test_size=0.2, random_state=SPLIT_SEEDS[0])
        seconds, dataset = time_call(compress_tuned, context, training, False)
        print(f"Seven-class covertype: {np.mean(dataset.predict(test) == test['target']):.4f} in {seconds:.0f} s.")


def compare(context, table, is_regression, seed, use_auc=False):
    """Return the score, log loss and fit time of bpformat and of LightGBM, on one 80/20 split."""
    table = table.astype(
        dict.fromkeys(table.select_dtypes(exclude="number").columns.drop("target", "ignore"), "category")
    )
    if not is_regression:
        table["target"] = pd.factorize(table["target"], sort=True)[0]
    training, test = train_test_split(table, test_size=0.2, random_state=seed)
    features, results = test.drop(columns="target"), []
    for fit in compress_tuned, fit_lightgbm:
        seconds, model = time_call(fit, context, training, is_regression)
        if is_regression:
            results.append((r2_score(test["target"], model.predict(features)), np.nan, seconds))
            continue
        probabilities = model.predict_proba(features)
        classes = test["target"].to_numpy()
        score = roc_auc_score(classes, probabilities[:, 1]) if use_auc else np.mean(probabilities.argmax(1) == classes)
        loss = -np.log(probabilities[np.arange(len(test)), classes].clip(_MIN_PROBABILITY)).mean()
        results.append((score, loss, seconds))
    return results


def compress_tuned(context, table, is_regression):
    task, path = "regression" if is_regression else "classification", context.temporary_directory / "tuned.bitpaths"
    return bp.compress(table, path, target="target", task=task, tune=True, overwrite=True, threads=context.threads)


def fit_lightgbm(context, table, is_regression):
    training, validation = train_test_split(table, test_size=0.1, random_state=0)
    model = (lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier)(
        n_estimators=1500,
        learning_rate=0.08,
        num_leaves=127 if len(table) >= 30_000 else 31,
        colsample_bytree=0.7,
        min_child_samples=10,
        n_jobs=context.threads,
        verbose=-1,
    )
    return model.fit(
        training.drop(columns="target"),
        training["target"],
        eval_X=validation.drop(columns="target"),
        eval_y=validation["target"],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    )


def thin_positives(table):
    is_positive = table["target"] == table["target"].value_counts().index[-1]
    positive_count = round((~is_positive).sum() * _RARE_FRACTION / (1 - _RARE_FRACTION))
    return pd.concat([table[~is_positive], table[is_positive].sample(positive_count, random_state=0)]).sort_index()
