"""The importer for XGBoost. It parses the JSON dump."""

import contextlib
import json
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from bpformat.errors import InputError
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.importers.common import Categories, ImportedModel, make_not_fitted_error, widen_float32_thresholds
from bpformat.typing import Record

if TYPE_CHECKING:
    from xgboost import Booster


def import_xgboost(model: object) -> ImportedModel:
    """Convert an XGBoost booster or its scikit-learn wrapper."""
    dump = json.loads(_get_booster(model).save_raw("json"))
    learner, version = dump["learner"], dump["version"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise InputError('A linear XGBoost model has no trees; fit it with booster="gbtree".')
    tree_model = booster.get("gbtree", booster)["model"]  # DART wraps a gbtree booster.
    names = learner.get("feature_names") or None
    encodings = tree_model.get("cats", {}).get("enc", [])
    feature_types = learner.get("feature_types", [])
    categorical_columns = [column for column, feature_type in enumerate(feature_types) if feature_type == "c"]
    if categorical_columns and names and not encodings:
        raise InputError("The model does not store its category values; refit it on a DataFrame with XGBoost 3.1+.")
    # A model fitted on an array distinguishes an unseen code from a missing one, so its columns stay numeric.
    categories = {
        column: _parse_categories(encodings[column], column, version) for column in categorical_columns if encodings
    }
    column_count = int(learner["learner_model_param"]["num_feature"])
    forest = build_forest([_parse_tree(tree) for tree in tree_model["trees"]], column_count)
    return ImportedModel(forest, names, categories, "absent_as_missing")


def _get_booster(model: object) -> "Booster":
    """Return the rounds that `model` predicts with: up to the best iteration for a wrapper, and all for a booster."""
    import xgboost

    if not isinstance(model, xgboost.Booster | xgboost.XGBModel):
        raise InputError(f"A {type(model).__name__} is not a tree model; pass an XGBoost Booster or XGBModel.")
    if isinstance(model, xgboost.Booster):
        try:
            model.num_features()
        except xgboost.core.XGBoostError as error:
            raise InputError("The XGBoost booster is empty; train or load it first.") from error
        return model
    if not model.__sklearn_is_fitted__():
        raise make_not_fitted_error(model)
    if model.missing is not None and not np.isnan(model.missing):
        raise InputError(
            f"The model treats {model.missing} as missing; pass its get_booster(), and replace that value by NaN."
        )
    booster = model.get_booster()
    stopped_early = model.booster != "gblinear" and hasattr(model, "best_iteration")
    return booster[: model.best_iteration + 1] if stopped_early else booster


def _parse_categories(encoding: Record, column: int, version: list[int]) -> Categories:
    if "offsets" not in encoding:
        return list(encoding["values"])
    text = bytes(byte & 0xFF for byte in encoding["values"])  # The dump has signed bytes.
    # XGBoost 3.2 counts characters instead of bytes, which truncates non-ASCII text.
    if text.isascii() or version >= [3, 4]:
        with contextlib.suppress(UnicodeDecodeError):
            return [text[start:end].decode() for start, end in pairwise(encoding["offsets"])]
    raise InputError(f"The non-ASCII categories of column {column} may be truncated; refit it with XGBoost 3.4+.")


def _parse_tree(fields: Record) -> Tree:
    # A value goes left if it is less than the split condition, that is, at most the preceding float32.
    thresholds = np.nextafter(np.array(fields["split_conditions"], np.float32), np.float32(-np.inf))
    spans = zip(fields["categories_nodes"], fields["categories_segments"], fields["categories_sizes"], strict=True)
    return Tree(
        left=np.array(fields["left_children"]),
        right=np.array(fields["right_children"]),
        column=np.array(fields["split_indices"]),
        threshold=widen_float32_thresholds(thresholds),
        missing_right=np.array(fields["default_left"]) == 0,
        sets={node: tuple(sorted(fields["categories"][start : start + size])) for node, start, size in spans},
    )
