"""The golden files and their expected results, as `spec/conformance.md` defines them."""

import json
import math
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parent / "golden"
EXPECTED = {path.stem: json.loads(path.read_bytes()) for path in sorted(GOLDEN.glob("*.json"))}
DATASETS = {name: expected for expected in EXPECTED.values() for name in expected.get("files", ())}
ERRORS = dict(EXPECTED["invalid"]["errors"])
METRICS = ("hamming", "leaf", "ercp")
WEIGHTS = ("uniform", "distance")


def expand_rows(expected):
    """Repeat each row `repeat` times, with consecutive ids. An id that is not repeated may be text."""
    return [
        [row_id + offset if offset else row_id, *cells]
        for row_id, *cells in expected["rows"]
        for offset in range(expected["repeat"])
    ]


def get_vote(query, metric=None, weights=None):
    """Return the expected vote with these options or, without any, the default prediction."""
    if metric is None:
        return query.get("blend") or get_vote(query, *query["default"])
    return query[metric][weights]


def to_json_cell(cell):
    """JSON has no NaN or infinity, so they are the strings "nan", "inf" and "-inf"."""
    return repr(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell


def assert_rows_equal(rows, expected):
    """Compare by `repr`, which distinguishes 1 from 1.0 and True, and 0.0 from -0.0."""
    assert [repr(list(map(to_json_cell, row))) for row in rows] == list(map(repr, expand_rows(expected)))


def assert_predictions_equal(actual, votes, task):
    expected = [vote["prediction"] for vote in votes]
    assert actual == (with_tolerance(expected) if task == "regression" else expected)


def with_tolerance(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-12)
