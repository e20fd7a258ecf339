"""Recognition of a last row that contains the sums of the columns above it."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat.tables.arrays import ArrowArray, from_numpy, from_strings, get_values, to_arrow
from bpformat.tables.io.header import NUMBER_OR_TIME
from bpformat.tables.parsing.options import BLANK_MARKERS, MISSING_MARKERS, ParseOptions
from bpformat.tables.parsing.text_formats import NUMBER_PARSERS, try_parse

_TOTALS_LABEL = re.compile(
    r"\b(tota(l|ls|le|li|al|lt|ux)|sum(|s|me|ma|a)|somme|gesamt\w*|insgesamt|all|razem|итого|всего)\b|合計|合计|总计|합계",
    re.IGNORECASE,
)
SAMPLE_ROWS = 200
"""The number of preceding rows that `find_totals_candidate` compares the last row with."""
_SAMPLE_COLUMNS = 4
_MIN_UNLABELED_ADDENDS = 10


class ColumnSums:
    """The running sum and the number of nonzero values of each column. A column that is not numeric sums to NaN."""

    def __init__(self, parse_options: ParseOptions) -> None:
        self.parse_options = parse_options
        self.sums, self.nonzero_counts = defaultdict[int, float](float), Counter[int]()

    def add(self, cells: pa.Table) -> None:
        for position, column in enumerate(cells.columns):
            if not math.isnan(self.sums[position]):
                values = _parse_numbers(column, self.parse_options)
                self.sums[position] += math.nan if values is None else float(values.sum())
                self.nonzero_counts[position] += 0 if values is None else int(np.count_nonzero(values))


@dataclass(frozen=True)
class TotalsCandidate:
    """A row that may contain column totals."""

    text: str
    numbers: dict[int, float]
    is_labeled: bool

    def matches_sums(self, sums: ColumnSums) -> bool:
        """Compare the row with `sums`, which include the row itself."""
        numbers = {position: number for position, number in self.numbers.items() if number or sums.sums[position]}
        addend_counts = [
            sums.nonzero_counts[position] - bool(number)
            for position, number in numbers.items()
            # A fraction may be the sum of values that were rounded afterwards.
            if math.isclose(sums.sums[position] - number, number, rel_tol=1e-12 if number.is_integer() else 1e-4)
        ]
        if self.is_labeled:  # Other columns of the row may contain averages.
            return max(addend_counts, default=0) > 1 and 2 * len(addend_counts) >= len(numbers)
        return len(addend_counts) == len(numbers) and sum(addend_counts) >= _MIN_UNLABELED_ADDENDS


def find_totals_candidate(cells: pa.Table, parse_options: ParseOptions) -> TotalsCandidate | None:
    """Return the last row if it has a label such as "Total", or numbers that exceed those of the preceding rows."""
    if not len(cells):
        return None
    row = [(column[-1].as_py() or "").strip() for column in cells.columns]
    sample = cells[max(0, len(cells) - 1 - SAMPLE_ROWS) : len(cells) - 1]
    numeric_positions = [position for position, cell in enumerate(row) if NUMBER_OR_TIME.fullmatch(cell)]
    labels = {position: row[position] for position in {*range(len(row))} - {*numeric_positions} if row[position]}

    def is_new_label(position: int) -> bool:
        return labels[position] not in sample.column(position).to_pylist()

    def parse_number(position: int) -> float | None:
        values = _parse_numbers(from_strings([row[position]]), parse_options)
        return float(values[0]) if values is not None and len(values) else None

    def is_outlier(position: int) -> bool:
        values = _parse_numbers(sample.column(position), parse_options)
        return values is not None and abs(parse_number(position) or 0) > float(abs(values).max(initial=0))

    is_labeled = any(_TOTALS_LABEL.search(label) and is_new_label(position) for position, label in labels.items())
    if not is_labeled and not (
        len(labels) <= 1
        and len(numeric_positions) > 1
        and all(map(is_new_label, labels))
        and sum(map(is_outlier, numeric_positions[:_SAMPLE_COLUMNS])) > 1
    ):
        return None
    numbers = {position: number for position in numeric_positions if (number := parse_number(position)) is not None}
    return TotalsCandidate(", ".join(filter(None, row))[:60], numbers, is_labeled)


def _parse_numbers(cells: ArrowArray | pa.ChunkedArray, parse_options: ParseOptions) -> np.ndarray | None:
    """Return the values of the cells that are not missing, or None unless all are numbers."""
    stripped = pc.utf8_trim_whitespace(to_arrow(cells)).drop_null()
    markers = from_strings([*BLANK_MARKERS, *MISSING_MARKERS, *parse_options.na])
    present = stripped.filter(pc.invert(pc.is_in(stripped, markers)))
    parser = NUMBER_PARSERS[parse_options.decimal or parse_options.inferred_decimal or "."]
    values = try_parse(parser, present) if len(present) else from_numpy(np.zeros(0))
    return None if values is None else get_values(values).astype(np.float64)
