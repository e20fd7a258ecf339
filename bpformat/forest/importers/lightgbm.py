"""The importer for LightGBM. It parses the text dump, because the JSON dump clamps infinities.

Nodes are numbered with LightGBM's splits first, followed by its leaves.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from bpformat.errors import InputError
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.importers.common import ColumnSampler, ImportedModel, make_not_fitted_error, unpack_bitset
from bpformat.forest.importers.pandas_categories import match_category_columns

if TYPE_CHECKING:
    from lightgbm import Booster

_ZERO_TOLERANCE = float(np.float32(1e-35))  # LightGBM treats values up to this magnitude as zero.
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_CATEGORICAL_FLAG, _DEFAULT_LEFT_FLAG = 1, 2
_ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2


def import_lightgbm(model: object, sample_column: ColumnSampler) -> ImportedModel:
    """Convert a LightGBM booster or its scikit-learn wrapper."""
    booster = _get_booster(model)
    text, _, _ = booster.model_to_string().partition("\nend of trees")  # The dump stops at the best iteration.
    header, *trees = (dict(re.findall(r"^(\w+)=(.*)$", block, re.MULTILINE)) for block in text.split("\nTree="))
    feature_infos = header["feature_infos"].split()  # Each is "none", "[min:max]", or category codes joined by ":".
    category_codes, names = _collect_category_codes(trees, feature_infos), booster.feature_name()
    categories = {column: codes.tolist() for column, codes in category_codes.items()}
    if category_lists := booster.pandas_categorical:
        sample = cache(lambda column: sample_column(column, names[column]))
        for column, values in match_category_columns(category_lists, feature_infos, sample).items():
            categories[column], category_codes[column] = list(values), np.arange(len(values))
    has_names = names != [f"Column_{column}" for column in range(len(names))]
    forest = build_forest([_parse_tree(fields, category_codes) for fields in trees], len(feature_infos))
    # LightGBM casts an integer array to float32, which changes only large values. It uses 1e300 for infinity.
    magnitudes = np.abs(np.concatenate([forest.thresholds, *category_codes.values()]))
    has_large_values = ((magnitudes >= _MAX_EXACT_FLOAT32_INTEGER) & (magnitudes <= 2.0**64)).any()
    return ImportedModel(
        forest, names if has_names else None, categories, "integers_as_float32" if has_large_values else ""
    )


def _get_booster(model: object) -> "Booster":
    import lightgbm

    if isinstance(model, lightgbm.Booster):
        return model
    if not isinstance(model, lightgbm.LGBMModel):
        raise InputError(f"A {type(model).__name__} is not a tree model; pass a LightGBM Booster or LGBMModel.")
    if not model.__sklearn_is_fitted__():
        raise make_not_fitted_error(model)
    return model.booster_


def _parse_array(fields: dict[str, str], name: str, dtype: type = np.int64) -> np.ndarray:
    return np.array(fields.get(name, "").split(), dtype)


def _iter_categorical_splits(fields: dict[str, str]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the node, the column and the codes that go left, for each categorical split of a tree."""
    columns, bitset_indices = _parse_array(fields, "split_feature"), _parse_array(fields, "threshold", np.float64)
    offsets, words = _parse_array(fields, "cat_boundaries"), _parse_array(fields, "cat_threshold")
    for node in np.flatnonzero(_parse_array(fields, "decision_type") & _CATEGORICAL_FLAG).tolist():
        index = int(bitset_indices[node])
        yield node, int(columns[node]), unpack_bitset(words[offsets[index] : offsets[index + 1]])


def _collect_category_codes(trees: list[dict[str, str]], feature_infos: list[str]) -> dict[int, np.ndarray]:
    """Return the sorted codes of each categorical column.

    `feature_infos` describes only the last training set, so an `init_model`'s trees may add to it or contradict it.
    """
    codes: dict[int, set[int]] = defaultdict(set)
    numeric_columns = set()
    for fields in trees:
        is_numeric = _parse_array(fields, "decision_type") & _CATEGORICAL_FLAG == 0
        numeric_columns.update(_parse_array(fields, "split_feature")[is_numeric].tolist())
        for _, column, left_codes in _iter_categorical_splits(fields):
            codes[column].update(left_codes.tolist())
    if mixed_columns := numeric_columns.intersection(codes):
        raise InputError(
            f"The model splits column {min(mixed_columns)} both as a number and as a category; "
            "continue training from init_model with the same categorical_feature."
        )
    for column, info in enumerate(feature_infos):
        if info != "none" and not info.startswith("[") and column not in numeric_columns:
            codes[column].update(map(int, info.split(":")))
    return {column: np.array(sorted(codes[column] - {-1}), np.int64) for column in sorted(codes)}


def _parse_tree(fields: dict[str, str], category_codes: dict[int, np.ndarray]) -> Tree:
    parse_array = partial(_parse_array, fields)
    column, raw_threshold = parse_array("split_feature"), parse_array("threshold", np.float64)
    decision_type = parse_array("decision_type")
    is_categorical, missing_type = decision_type & _CATEGORICAL_FLAG != 0, decision_type >> 2 & 3
    default_right, zero_right = decision_type & _DEFAULT_LEFT_FLAG == 0, raw_threshold < 0
    if (~is_categorical & (missing_type == _ZERO_IS_MISSING) & (default_right != zero_right)).any():
        raise InputError(
            "The model treats zero as missing; refit it with zero_as_missing=False and NaN for missing values."
        )
    zero_boundary = np.where(zero_right, np.nextafter(-_ZERO_TOLERANCE, -1), _ZERO_TOLERANCE)
    threshold = np.where(np.abs(raw_threshold) <= _ZERO_TOLERANCE, zero_boundary, raw_threshold)
    missing_right = is_categorical | np.where(missing_type == _NAN_IS_MISSING, default_right, zero_right)

    sets = {
        node: tuple(np.flatnonzero(~np.isin(category_codes[split_column], left_codes)).tolist())
        for node, split_column, left_codes in _iter_categorical_splits(fields)
    }

    split_count = len(column)
    children = parse_array("left_child"), parse_array("right_child")
    left, right = (np.where(child < 0, split_count + ~child, child) for child in children)
    leaf_padding = np.full(split_count + 1, -1)
    left, right, column, threshold, missing_right = (
        np.concatenate([array, leaf_padding]) for array in (left, right, column, threshold, missing_right)
    )
    return Tree(left, right, column, threshold, missing_right, sets)
