"""Cross-validated scores, by method and by code size."""

import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bpformat._utils.storage import resolve_urls
from bpformat._utils.validation import to_list
from bpformat.errors import InputError
from bpformat.evaluation.folds import Folds, FoldsLike, GroupsLike, suppress_notices
from bpformat.evaluation.methods import (
    METHODS,
    encode_test_rows,
    encode_training_rows,
    predict_from_codes,
    reset_to_paper_defaults,
)
from bpformat.layouts.registry import write_dataset_file
from bpformat.training.config import TrainingConfig
from bpformat.training.labels import EncodedLabels
from bpformat.training.pipeline import fit_and_encode, open_profile
from bpformat.training.tuning.scoring import Scorer
from bpformat.training.tuning.voting import NeighborVoter, truncate_codes
from bpformat.typing import Layout, Scoring, StorageOptions, TableLike, TargetLike

PAPER_RATIOS = (1, 2, 4, 6, 8, 10, 20, 30, 40, 50, 60, 70, 80)

_MEASURED_LAYOUTS: tuple[Layout, ...] = ("mapped", "archive")
_MIN_PROBABILITY = 1e-6  # A vote can give the true class 0, which would make the log loss infinite.
_TIMING_COLUMNS = ["fit_seconds", "predict_seconds"]


def evaluate(
    table: TableLike,
    *,
    target: TargetLike,
    folds: FoldsLike = 10,
    scoring: Scoring | None = None,
    groups: GroupsLike | None = None,
    methods: str | Sequence[str] | None = None,
    sizes: bool = True,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
    **options: object,
) -> pd.DataFrame:
    """Cross-validate Bitpaths against other models, and gradient boosting on decoded rows against the source.

    Parameters
    ----------
    table : table-like
        The table, in any form that `compress` accepts. It is loaded into memory.
    target : str, int, list or array-like
        The target columns, or the labels themselves.
    folds : int, splitter or iterable of pairs, default 10
        The number of shuffled folds, a scikit-learn splitter, or pairs of training and test row indices.
    scoring : str or callable, optional
        A scikit-learn scorer or its name. The default is accuracy or R². Tuning maximizes it too.
    groups : str, int or array-like of shape (n_rows,), optional
        A column, which is then excluded from the features, or one value per row. A group is never split across folds.
    methods : str or sequence of str, optional
        Any of "baseline", "knn", "forest", "ercp", "bitpaths", "boosting" and "decoded". The default is all of
        them, except "decoded" for a deep forest. "decoded" is the model of "boosting", trained on decoded rows.
    sizes : bool, default True
        Whether to also compress the entire table and measure the file sizes.
    threads : int, optional
        The thread count. The default is all cores.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.
    **options : object
        The options of `compress` for column roles, the forest and the vote. Tuning runs inside each fold.

    Returns
    -------
    DataFrame
        One row per method, with these columns. ``attrs["scoring"]`` is the name of the scorer.

        - ``score``, ``std``: the mean and standard deviation over the folds.
        - ``balanced_accuracy``, ``auc``: for classification, unless `scoring` is given.
        - ``log_loss``: for classification, with probabilities raised to at least 1e-6.
        - ``tested``: the number of rows scored.
        - ``bits``, ``paper_ratio``: bits per row, and ``32 * n_features / bits``.
        - ``mapped_bytes``, ``archive_bytes``: the file sizes, if `sizes` is true.
        - ``fit_seconds``, ``predict_seconds``: the mean time per fold.

    Raises
    ------
    InputError
        If the table or an option is invalid.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> result = bp.evaluate(X, target=y, folds=3, trees=10, methods=["baseline", "bitpaths"])
    >>> result["score"].idxmax()
    'bitpaths'
    """
    if methods is None:
        forest = options.get("forest")
        is_deep_forest = getattr(getattr(forest, "model_", forest), "layers", ())
        methods = [method for method in METHODS if not (is_deep_forest and method == "decoded")]
    methods = to_list(methods)
    if not methods or set(methods) - set(METHODS):
        raise InputError(f"methods must be one or more of {', '.join(METHODS)}, got {methods!r}.")
    table_folds = Folds(
        resolve_urls(table, storage_options), _build_config(target, scoring, options), folds, groups, threads
    )
    scorers = _build_scorers(scoring, table_folds.labels)
    with suppress_notices():
        table_folds.config = _adopt_fitted_shape(table_folds, threads)
        records = []
        for fold in table_folds:
            for method in dict.fromkeys(methods):
                fit_start = time.perf_counter()
                predict = METHODS[method](fold, threads)
                predict_start = time.perf_counter()
                labels, predictions = predict()
                durations = predict_start - fit_start, time.perf_counter() - predict_start
                timings = dict(zip(_TIMING_COLUMNS, durations, strict=True))
                records.append({"method": method, **_compute_scores(scorers, labels, predictions), **timings})
        summary = _summarize_folds(pd.DataFrame(records), "method")
        size_columns = _tabulate_sizes(table_folds, summary.index, sizes, threads)
    result = pd.concat([summary.drop(columns=_TIMING_COLUMNS), size_columns, summary[_TIMING_COLUMNS]], axis=1)
    result.attrs["scoring"] = scorers["score"].name
    return result


def score_by_size(
    table: TableLike,
    *,
    target: TargetLike,
    ratios: Iterable[float] = PAPER_RATIOS,
    folds: FoldsLike = 10,
    scoring: Scoring | None = None,
    groups: GroupsLike | None = None,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
    **options: object,
) -> pd.DataFrame:
    """Cross-validate Bitpaths at several compression ratios.

    Each fold fits, and tunes if requested, only the largest forest. The smaller forests are its first trees,
    and the predictor is "knn".

    Parameters
    ----------
    table : table-like
        The table, in any form that `compress` accepts. It is loaded into memory.
    target : str, int, list or array-like
        The target columns, or the labels themselves.
    ratios : iterable of float, optional
        Values of ``32 * n_features / bits``. The default is the paper's: 1, 2, 4, 6, 8, 10, 20, ... 80.
    folds : int, splitter or iterable of pairs, default 10
        The number of shuffled folds, a scikit-learn splitter, or pairs of training and test row indices.
    scoring : str or callable, optional
        A scikit-learn scorer or its name. The default is accuracy or R². Tuning maximizes it too.
    groups : str, int or array-like of shape (n_rows,), optional
        A column, which is then excluded from the features, or one value per row. A group is never split across folds.
    threads : int, optional
        The thread count. The default is all cores.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.
    **options : object
        As in `evaluate`, except for `trees`, `ratio`, `tolerance` and a fitted `forest`.

    Returns
    -------
    DataFrame
        The columns ``score``, ``std``, ``log_loss``, ``tested``, ``bits`` and ``paper_ratio`` of `evaluate`, indexed by
        the distinct tree counts that the ratios give.

    Raises
    ------
    InputError
        If the table or an option is invalid, or an option fixes the number of trees.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> from bpformat.evaluation import score_by_size
    >>> score_by_size(X, target=y, ratios=[1, 4], folds=3)["bits"].to_dict()
    {4: 32, 16: 128}
    """
    config = _build_config(target, scoring, options)
    if not config.trains_forest or {config.trees, config.ratio, config.tolerance} != {None}:
        raise InputError("ratios determines the number of trees; omit trees, ratio, tolerance and any fitted forest.")
    if config.predictor == "blend":
        raise InputError(
            'A blend is fitted to one forest size; omit predictor="blend", or call evaluate for each size.'
        )
    table_folds = Folds(resolve_urls(table, storage_options), replace(config, predictor="knn"), folds, groups, threads)
    feature_count = table_folds.feature_count
    tree_counts = sorted({replace(config, ratio=ratio).resolve_tree_count(feature_count) for ratio in ratios})
    if not tree_counts:
        raise InputError("ratios is empty; pass at least one ratio.")
    table_folds.config = replace(table_folds.config, trees=tree_counts[-1])
    scorers = {"score": Scorer(scoring, table_folds.labels.task)}
    records = []
    with suppress_notices():
        for fold in table_folds:
            metadata, training_codes = encode_training_rows(fold, threads)
            test_codes = encode_test_rows(fold, metadata, threads)
            for tree_count in tree_counts:
                forest = metadata.model.forest.truncate(tree_count)
                codes, queries = (truncate_codes(codes, forest.code_bits) for codes in (training_codes, test_codes))
                voter = NeighborVoter(forest, codes, fold.training_labels, threads)
                predictions = predict_from_codes(voter, metadata, queries)
                records.append({"trees": tree_count, **_compute_scores(scorers, fold.test_labels, predictions)})
    result = _summarize_folds(pd.DataFrame(records), "trees")
    result.attrs["scoring"] = scorers["score"].name
    bits = np.array(tree_counts) * config.tree_depth
    return result.assign(bits=bits, paper_ratio=32 * feature_count / bits)


def _build_config(target: TargetLike, scoring: Scoring | None, options: dict[str, Any]) -> TrainingConfig:
    if unknown := set(options) - {field.name for field in fields(TrainingConfig)}:
        raise InputError(
            f"Unknown option {min(unknown)!r}; expected an option of compress for column roles, the forest or the vote."
        )
    if options.get("lossless") or options.get("missing_labels") == "keep":
        raise InputError("evaluate stores no rows and scores every label; omit lossless and missing_labels.")
    return TrainingConfig(target=target, scoring=scoring, **options)


def _build_scorers(scoring: Scoring | None, labels: EncodedLabels) -> dict[str, Scorer]:
    """Return the scorer of each output column."""
    scorers = {"score": Scorer(scoring, labels.task)}
    if scoring is None and labels.classes:
        is_binary = all(len(classes) <= 2 for classes in labels.classes)
        scorers["balanced_accuracy"] = Scorer("balanced_accuracy", "classification")
        scorers["auc"] = Scorer("roc_auc" if is_binary else "roc_auc_ovr", "classification")
    return scorers


def _adopt_fitted_shape(folds: Folds, threads: int | None) -> TrainingConfig:
    """Copy the tree count and depth of a fitted forest to the configuration, so that the other methods match it."""
    if folds.config.trains_forest:
        return folds.config
    with open_profile(folds.table, folds.config, None, threads) as (_, model):
        assert model is not None
        return replace(folds.config, trees=model.trees, depth=model.depth)


def _compute_scores(scorers: dict[str, Scorer], labels: EncodedLabels, predictions: np.ndarray) -> dict[str, float]:
    scores = {name: scorer(labels, predictions) for name, scorer in scorers.items()}
    if labels.classes:
        true_probabilities = np.take_along_axis(predictions, labels.values + labels.class_offsets[:-1], axis=1)
        scores["log_loss"] = -np.log(np.maximum(true_probabilities, _MIN_PROBABILITY)).mean()
    return scores | {"tested": len(labels)}


def _summarize_folds(records: pd.DataFrame, key: str) -> pd.DataFrame:
    """Average each score over the folds in which it is defined."""
    grouped = records.groupby(key, sort=False)
    summary = grouped.mean().assign(tested=grouped["tested"].sum())
    summary.insert(1, "std", grouped["score"].std())
    return summary


def _tabulate_sizes(folds: Folds, methods: pd.Index, measure_files: bool, threads: int | None) -> pd.DataFrame:
    """Return the size columns of `evaluate`, with one row per method."""
    config, raw_bits = folds.config, 32 * folds.feature_count
    code_bits = config.resolve_tree_count(folds.feature_count) * config.tree_depth
    sizes = {"knn": {"bits": raw_bits}, "ercp": {"bits": code_bits}, "bitpaths": {"bits": code_bits}}
    configs = {"ercp": reset_to_paper_defaults(config).apply_ercp_defaults(), "bitpaths": config}
    for method, method_config in configs.items():
        if measure_files and (method in methods or (method == "bitpaths" and "decoded" in methods)):
            sizes[method] = _measure_file_sizes(folds, method_config, threads)
    sizes["decoded"] = sizes["bitpaths"]
    columns = pd.DataFrame.from_dict(sizes, orient="index").reindex(methods).astype("Int64")
    columns.insert(1, "paper_ratio", raw_bits / columns["bits"].astype(float))
    return columns


def _measure_file_sizes(folds: Folds, config: TrainingConfig, threads: int | None) -> dict[str, int]:
    with fit_and_encode(folds.table, config, threads=threads) as (metadata, batch_iterator):
        batches = list(batch_iterator)
    sizes = {"bits": metadata.model.forest.code_bits}
    with tempfile.TemporaryDirectory() as directory:
        for layout in _MEASURED_LAYOUTS:
            path = Path(directory, layout)
            write_dataset_file(path, layout, metadata, batches, overwrite=False, threads=threads)
            sizes[f"{layout}_bytes"] = path.stat().st_size
    return sizes
