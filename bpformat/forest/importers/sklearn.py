"""The importer for scikit-learn's trees and ensembles."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bpformat.errors import InputError
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.importers.common import (
    Categories,
    ImportedModel,
    make_not_fitted_error,
    unpack_bitset,
    widen_float32_thresholds,
)

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_BITSET_SPLIT, _HASH_SPLIT = 1, 2


def import_sklearn(model: "BaseEstimator") -> ImportedModel:
    """Convert a decision tree, a forest or a gradient boosting model."""
    from sklearn import ensemble, tree

    histogram_types = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
    ensemble_types = (
        ensemble.RandomForestClassifier,
        ensemble.RandomForestRegressor,
        ensemble.RandomTreesEmbedding,
        ensemble.ExtraTreesClassifier,
        ensemble.ExtraTreesRegressor,
        ensemble.GradientBoostingClassifier,
        ensemble.GradientBoostingRegressor,
    )
    if isinstance(model, tree.BaseDecisionTree):
        categories = _read_categories(model, "categorical")
        trees = [_import_decision_tree(model, categories)]
    elif isinstance(model, ensemble_types):
        _check_fitted(model, "estimators_")
        categories = _read_categories(model, "categorical")
        trees = [_import_decision_tree(estimator, categories) for estimator in np.ravel(model.estimators_)]
    elif isinstance(model, histogram_types):
        trees, categories = _import_histogram_trees(model)
    else:
        raise InputError(
            f"A {type(model).__name__} cannot be imported; pass the decision tree, random forest, extra trees, "
            "gradient boosting or RandomTreesEmbedding model itself."
        )
    names = model.feature_names_in_.tolist() if hasattr(model, "feature_names_in_") else None
    return ImportedModel(build_forest(trees, model.n_features_in_), names, categories)


def extract_tree(model: "BaseEstimator") -> Tree:
    """Return a decision tree with its thresholds unchanged, which is exact only for float32 input."""
    _check_fitted(model, "tree_")
    tree = model.tree_
    return Tree(tree.children_left, tree.children_right, tree.feature, tree.threshold, tree.missing_go_to_left == 0)


def _check_fitted(model: object, attribute: str) -> None:
    if not hasattr(model, attribute):
        raise make_not_fitted_error(model)


def _import_decision_tree(model: "BaseEstimator", categories: dict[int, Categories]) -> Tree:
    """Return a decision tree that is exact for float64 input."""
    tree = extract_tree(model)
    if categories:
        nodes = model.tree_.__getstate__()["nodes"]
        for node in np.flatnonzero(np.isin(tree.column, list(categories)) & (tree.left >= 0)).tolist():
            codes = np.arange(len(categories[tree.column[node]]), dtype=np.uint32)
            bitset, split_kind = nodes["left_cat_bitset"][node], nodes["split_kind"][node]
            if split_kind == _BITSET_SPLIT:
                goes_left = np.isin(codes, unpack_bitset(bitset))
            elif split_kind == _HASH_SPLIT:
                goes_left = _hash_lowbias32(codes ^ bitset[0]) & 1 == 1
            else:  # The split separates missing values from all others.
                goes_left = codes <= tree.threshold[node]
            tree.sets[node] = tuple(codes[~goes_left].tolist())
    return replace(tree, threshold=widen_float32_thresholds(tree.threshold))


def _hash_lowbias32(values: np.ndarray) -> np.ndarray:
    """Apply Chris Wellons's lowbias32 hash, with which an extra tree assigns categories to children."""
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        values = (values ^ values >> shift) * np.uint32(multiplier)
    return values


def _read_categories(model: "BaseEstimator", encoder_name: str) -> dict[int, Categories]:
    """Return the values of each categorical column, from the model's ordinal encoder."""
    import pandas as pd

    if getattr(model, "is_categorical_", None) is None:
        return {}
    if getattr(model, "_preprocessor", None) is None:
        raise InputError("A tree of a forest does not store its category values; pass the forest itself.")
    arrays = model._preprocessor.named_transformers_[encoder_name].categories_
    columns = np.flatnonzero(model.is_categorical_).tolist()
    categories = {column: values.tolist() for column, values in zip(columns, arrays, strict=True)}
    for column, values in categories.items():
        if values and isinstance(values[-1], float) and np.isnan(values[-1]):
            values.pop()
        if pd.isna(values).any():
            raise InputError(
                f"The model treats None as a category of column {column}; refit it with NaN for missing values."
            )
    return categories


def _import_histogram_trees(model: "BaseEstimator") -> tuple[list[Tree], dict[int, Categories]]:
    """Return the trees of a HistGradientBoosting model, and the values of its categorical columns."""
    _check_fitted(model, "_predictors")
    predictors = [predictor for iteration in model._predictors for predictor in iteration]
    columns, categories = np.arange(model.n_features_in_), _read_categories(model, "encoder")
    if model.is_categorical_ is not None:
        columns = np.argsort(~model.is_categorical_, kind="stable")  # The model moves categorical columns to the front.
    trees = []
    for predictor in predictors:
        nodes = predictor.nodes
        tree = Tree(
            left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.intp)),
            right=nodes["right"].astype(np.intp),
            column=columns[nodes["feature_idx"]],
            threshold=nodes["num_threshold"],
            missing_right=nodes["missing_go_to_left"] == 0,
        )
        for node in np.flatnonzero(nodes["is_categorical"]).tolist():
            left_categories = unpack_bitset(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            category_count = len(categories[tree.column[node]])
            tree.sets[node] = tuple(np.setdiff1d(np.arange(category_count), left_categories).tolist())
        trees.append(tree)
    return trees, categories
