"""Detection of numerals that float64 cannot represent."""

import re
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.tables.arrays import ArrowArray, get_text_buffers

_MAX_EXACT_DIGITS = 15
_EXPONENT_OR_NON_DIGIT = re.compile(r"[eE].*|[^0-9]")


def is_rounded(numeral: str, value: float) -> bool:
    """Return whether `value`, printed with as many significant digits as `numeral`, has other digits."""
    if not (digits := _get_significant_digits(numeral)):
        return False
    # At a power of two, the shortest form need not be the nearest one of its length.
    return all(_get_significant_digits(format(value, spec)) != digits for spec in (f".{len(digits) - 1}e", ""))


def are_short_numerals(cells: ArrowArray) -> bool:
    """Return whether parsed cells surely round-trip: few digits, a point, a minus sign, and no leading zero."""
    offsets, text = get_text_buffers(cells)
    lengths = np.diff(offsets)
    if lengths.max(initial=0) > _MAX_EXACT_DIGITS or text.tobytes().translate(None, b"-.0123456789"):
        return False
    starts, stops = offsets[:-1] - offsets[0], offsets[1:] - offsets[0]
    if not lengths.all() or (text[stops - 1] == ord("-")).any():
        return False
    starts = starts + (text[starts] == ord("-"))
    starts = starts[starts + 1 < stops]
    return not ((text[starts] == ord("0")) & (text[starts + 1] != ord("."))).any()


def find_rounded_cell(cells: ArrowArray, values: ArrowArray) -> str | None:
    """Return the first of `cells` whose parsed float64 in `values` lacks some of its digits."""
    is_long = pc.greater(pc.binary_length(cast(pa.StringArray, cells)), pa.scalar(_MAX_EXACT_DIGITS))
    is_candidate = pc.or_(is_long, pc.match_substring_regex(cells, r"[eE][-+]?\d{3}"))
    cells, values = cells.filter(is_candidate), values.filter(is_candidate)
    is_candidate = pc.not_equal(cells, values.cast(cells.type))  # Most long cells are a float's shortest form.
    pairs: zip[tuple[Any, Any]] = zip(
        cells.filter(is_candidate).to_pylist(), values.filter(is_candidate).to_pylist(), strict=True
    )
    return next((cell for cell, value in pairs if is_rounded(cell, value)), None)


def _get_significant_digits(numeral: str) -> str:
    return _EXPONENT_OR_NON_DIGIT.sub("", numeral).strip("0")
