"""Formatting of codes and tree nodes as conjunctions of conditions on features."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.model import Model
from bpformat.forest.bounds import Bounds
from bpformat.forest.structure import Forest
from bpformat.query.decoding.feature_bounds import (
    FeatureBounds,
    ObjectArray,
    compute_code_bounds,
    compute_decode_rows,
    to_object_array,
)
from bpformat.typing import Codes

_EMPTY_RULE = "any row"


class _PathConstraint(NamedTuple):
    """The constraint that the path to a node imposes on one feature."""

    low: float = -math.inf
    high: float = math.inf
    may_be_missing: bool = True
    set_tests: tuple[tuple[int, bool], ...] = ()
    """The index of each tested category set, and whether the value is a member."""

    def apply_split(self, forest: Forest, split: int, goes_right: bool) -> "_PathConstraint":
        """Return the constraint at one child of the node `split`."""
        low, high, may_be_missing, set_tests = self
        if (test := int(forest.test[split])) < 0:
            set_tests = (*set_tests, (~test, goes_right))
        else:
            threshold = float(forest.thresholds[forest.threshold_offsets[forest.column[split]] + test])
            low, high = (max(low, threshold), high) if goes_right else (low, min(high, threshold))
        may_be_missing = may_be_missing and goes_right == bool(forest.missing_right[split])
        return _PathConstraint(low, high, may_be_missing, set_tests)


def format_code_rules(
    metadata: DatasetMetadata,
    codes: Codes,
    separator: str = "\nand ",
    feature_matrix: np.ndarray | None = None,
    other_codes: Codes | None = None,
) -> list[str]:
    """Return the rule of each code, with one condition per tested feature.

    `feature_matrix` has the rows of `codes`, if they are known. With `other_codes`, a rule holds for both of its codes.
    """
    model, rules = metadata.model, list[str]()
    had_missing = np.ones(len(model.schema.features), bool)
    had_missing[list(metadata.complete_features)] = False
    for row_range in split_range(len(codes), compute_decode_rows(model)) or [slice(0)]:
        bounds = compute_code_bounds(model, codes[row_range], threads=1)
        if other_codes is not None:
            bounds = _join_bounds(bounds, compute_code_bounds(model, other_codes[row_range], threads=1))
        is_plausible = had_missing if feature_matrix is None else had_missing | np.isnan(feature_matrix[row_range])
        rules += _format_rules(model, replace(bounds, may_be_missing=bounds.may_be_missing & is_plausible), separator)
    return rules


def _join_bounds(first: Bounds, second: Bounds) -> Bounds:
    """Return the tightest bounds that contain both. A feature is untested if they exclude no value."""
    low, high = np.minimum(first.low, second.low), np.maximum(first.high, second.high)
    is_bounded = (low > -np.inf) | (high < np.inf)
    allowed_bits = {column: bits | second.allowed_bits[column] for column, bits in first.allowed_bits.items()}
    for column, bits in allowed_bits.items():
        is_bounded[:, column] = np.bitwise_count(bits).sum(axis=1) <= len(first.set_categories[column])
    must_be_missing = first.must_be_missing & second.must_be_missing
    tested = must_be_missing | (is_bounded & ~first.must_be_missing & ~second.must_be_missing)
    may_be_missing = first.may_be_missing | second.may_be_missing
    return Bounds(low, high, tested, may_be_missing, must_be_missing, first.set_categories, allowed_bits)


def _format_rules(model: Model, bounds: Bounds, separator: str) -> list[str]:
    conditions_by_row: list[list[str]] = [[] for _ in bounds.tested]
    for index in np.flatnonzero(bounds.tested.any(axis=0)).tolist():
        feature = model.schema.features[index]
        conditions = _format_conditions(FeatureBounds(feature, bounds, index), str(feature.name))
        row_indices = np.flatnonzero(bounds.tested[:, index])
        for row_index, condition in zip(row_indices.tolist(), conditions[row_indices].tolist(), strict=True):
            conditions_by_row[row_index].append(condition)
    return [separator.join(row_conditions) or _EMPTY_RULE for row_conditions in conditions_by_row]


def format_node_rules(model: Model, feature_names: Sequence[str]) -> list[str]:
    """Return the rule of each node in preorder, with one condition per feature that its path tests."""
    forest = model.forest
    paths: list[dict[int, _PathConstraint]] = [{}] * forest.node_count
    # By feature index: the distinct constraints, whose text is filled in afterward.
    conditions: dict[int, dict[_PathConstraint, str]] = defaultdict(dict)
    for split in np.flatnonzero(~forest.is_leaf).tolist():
        feature_index = int(forest.column[split])
        for child, goes_right in [(split + 1, False), (forest.right[split], True)]:
            constraint = paths[split].get(feature_index, _PathConstraint()).apply_split(forest, split, goes_right)
            paths[child] = paths[split] | {feature_index: constraint}
            conditions[feature_index][constraint] = ""
    for feature_index, text_by_constraint in conditions.items():
        constraints = list(text_by_constraint)
        bounds = FeatureBounds(model.schema.features[feature_index], _build_bounds(forest, constraints), 0)
        texts = _format_conditions(bounds, feature_names[feature_index])
        text_by_constraint.update(zip(constraints, texts, strict=True))
    return [
        " and ".join(conditions[feature_index][constraint] for feature_index, constraint in path.items()) or _EMPTY_RULE
        for path in paths
    ]


def _build_bounds(forest: Forest, constraints: Sequence[_PathConstraint]) -> Bounds:
    """Convert constraints on one feature to `Bounds` of shape (n_constraints, 1)."""
    lows, highs, missing_flags, _ = zip(*constraints, strict=True)
    low, high, may_be_missing = (np.array(values)[:, None] for values in (lows, highs, missing_flags))
    tested = np.ones_like(may_be_missing)
    set_indices = {index for constraint in constraints for index, _ in constraint.set_tests}
    if not set_indices:
        return Bounds(low, high, tested, may_be_missing, low >= high, {}, {})

    members_by_set = {index: forest.set_members[slice(*forest.set_offsets[index : index + 2])] for index in set_indices}
    categories = np.unique(np.concatenate(list(members_by_set.values())))
    # The last element of a mask represents the categories that no set contains.
    masks = {index: np.append(np.isin(categories, members), False) for index, members in members_by_set.items()}
    is_allowed = np.array(
        [
            np.all([masks[index] == is_member for index, is_member in constraint.set_tests], axis=0)
            for constraint in constraints
        ]
    )
    must_be_missing = np.asarray(~is_allowed.any(axis=1, keepdims=True))
    allowed_bits = np.packbits(is_allowed, axis=1)
    return Bounds(low, high, tested, may_be_missing, must_be_missing, {0: categories}, {0: allowed_bits})


def _format_conditions(bounds: FeatureBounds, name: str) -> ObjectArray:
    """Return the condition on the feature `name` for each row of `bounds`. Each distinct bound is formatted once."""
    is_pinned = bounds.has_single_value()
    values = to_object_array(bounds.feature, bounds.choose_representatives()) if is_pinned.any() else is_pinned
    missing_text, texts = f"{name} is missing", []
    for index, (low, high, categories) in enumerate(
        zip(*bounds.decode_endpoints(), bounds.decode_categories(), strict=True)
    ):
        if categories == ():
            texts.append((missing_text, missing_text))
            continue
        if is_pinned[index]:
            text = f"{name} = {_format_value(values[index])}"
        elif categories is not None:
            text = f"{name} in {{{', '.join(map(_format_value, categories))}}}"
        elif low is None:
            text = f"{name} is present" if high is None else f"{name} <= {_format_value(high)}"
        elif high is None:
            text = f"{name} > {_format_value(low)}"
        else:
            text = f"{_format_value(low)} < {name} <= {_format_value(high)}"
        texts.append((text, f"{text} (or missing)"))
    conditions = np.array(texts, object)[bounds.bound_indices, bounds.may_be_missing.astype(np.intp)]
    conditions[bounds.must_be_missing] = missing_text
    return conditions


def _format_value(value: object) -> str:
    return repr(value) if isinstance(value, str) else str(value).removesuffix(".0")
