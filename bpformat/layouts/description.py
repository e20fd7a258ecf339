"""Validation of the description record, which every layout stores and `info` reads without heavy imports."""

import json
import math

from bpformat._utils.limits import MAX_COLUMNS, MAX_DEPTH, MAX_TREES
from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import CorruptFileError, check_integrity, parse_as
from bpformat.typing import METRICS, PREDICTORS, TASKS, WEIGHTS, Record

DEFAULTS: Record = {
    "kind": "random",
    "task": None,
    "targets": [],
    "id": None,
    "kept": [],
    "next_id": 0,
    "k": 10,
    "metric": "hamming",
    "weights": "uniform",
    "predictor": "knn",
    "class_weight": None,
    "source_bytes": None,
    "metadata": {},
    "tuning": {},
    "columns": None,
    "class_counts": None,
    "lossless": 0,
    "missing_labels": False,
    "unsampled_missing": [],
}
_INTEGER_RANGES = {
    "rows": (0, 1 << 62),
    "trees": (1, MAX_TREES),
    "depth": (1, MAX_DEPTH),
    "features": (0, MAX_COLUMNS),
    "next_id": (0, 1 << 62),
    "k": (1, 1 << 62),
}


def validate_description(record: object) -> Record:
    """Return a stored description with its defaults filled in. `Field.from_record` validates the fields in full."""
    if not isinstance(record, dict):
        raise CorruptFileError("the description is missing or is not a map")
    description = DEFAULTS | record

    def check_key(key: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise CorruptFileError(f"description key {key!r} must be {expected}, got {description.get(key)!r:.40}")

    for key, (minimum, maximum) in _INTEGER_RANGES.items():
        is_in_range = is_integer_in_range(description.get(key), minimum, maximum)
        check_key(key, is_in_range, f"an integer from {minimum} to {maximum}")
    for key in ("kind", "targets", "kept", "metadata", "tuning", "missing_labels", "unsampled_missing"):
        expected_type = type(DEFAULTS[key])
        check_key(key, isinstance(description[key], expected_type), f"a {expected_type.__name__}")

    task, targets, id_field = description["task"], description["targets"], description["id"]
    fields = [*targets, *description["kept"], *([] if id_field is None else [id_field])]
    check_integrity(all(isinstance(field, list) and len(field) >= 2 for field in fields), "malformed field record")
    with parse_as("description"):  # `info` and the HDF5 layouts serialize these values as JSON.
        json.dumps([fields, description["metadata"], description["tuning"]])

    for key, choices in ("task", TASKS if targets else (None,)), ("metric", METRICS), ("weights", WEIGHTS):
        check_key(key, description[key] in choices, f"one of {list(choices)}")
    check_key(
        "predictor", description["predictor"] in PREDICTORS[: 2 if targets else 1], "'knn', or 'blend' with a target"
    )
    check_key(
        "lossless", is_integer_in_range(description["lossless"], 0, len(description["kept"])), "a count of kept columns"
    )
    are_features = (
        is_integer_in_range(index, 0, description["features"] - 1) for index in description["unsampled_missing"]
    )
    check_key("unsampled_missing", all(are_features), "a list of feature indices")
    source_bytes = description["source_bytes"]
    check_key("source_bytes", source_bytes is None or is_integer_in_range(source_bytes), "None or an integer >= 0")
    if (class_weight := description["class_weight"]) is not None:
        is_pair_list = isinstance(class_weight, list) and all(map(_is_class_weight_pair, class_weight))
        check_key("class_weight", class_weight == "balanced" or is_pair_list, "'balanced' or [class, weight] pairs")
        is_single_target_classification = task == "classification" and len(targets) == 1
        check_key("class_weight", is_single_target_classification, "None except for single-target classification")
    if (class_counts := description["class_counts"]) is not None:
        is_valid = task == "classification" and isinstance(class_counts, list) and len(class_counts) == len(targets)
        is_valid = is_valid and all(map(_is_class_count_list, class_counts, targets, strict=True))
        check_key("class_counts", is_valid, "a list of [class, count] pairs for each classification target")
    return description


def _is_class_count_list(pairs: object, target: list[object]) -> bool:
    class_type = str if target[1] == "text" else int | float
    return isinstance(pairs, list) and all(
        isinstance(pair, list)
        and len(pair) == 2
        and isinstance(pair[0], class_type)
        and is_integer_in_range(pair[1], 1)
        for pair in pairs
    )


def _is_class_weight_pair(pair: object) -> bool:
    if not isinstance(pair, list) or len(pair) != 2:
        return False
    label, weight = pair
    return isinstance(label, str | int | float) and type(weight) is float and 0 < weight < math.inf
