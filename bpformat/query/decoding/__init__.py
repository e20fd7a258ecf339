"""Decoding of codes into bounds, probable values and rules, in the source's column names and types."""

from bpformat.query.decoding.feature_bounds import compute_decode_rows
from bpformat.query.decoding.frames import build_bounds_frame, compute_retention, decode_features
from bpformat.query.decoding.rules import format_code_rules, format_node_rules

__all__ = [
    "build_bounds_frame",
    "compute_decode_rows",
    "compute_retention",
    "decode_features",
    "format_code_rules",
    "format_node_rules",
]
