import csv
import datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import pytest

from bpformat.errors import InputError, Notice
from bpformat.tables.io.writers import write_frames

FORMULAS = ["=1+1", "@SUM(A1)", "+A1", "-2+3*cmd|x", "\t=1"]
NON_FORMULAS = ["-5", "+44 20", "-1.5e-3", "a=b", "-"]


def read_rows(path, separator=","):
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (datetime.date(1885, 6, 15), "1885-06-15"),
        (pd.Timestamp("1900-01-01"), "1900-01-01 00:00:00"),
        (pd.Timestamp("2024-01-31 10:30"), datetime.datetime(2024, 1, 31, 10, 30)),
        (pd.Timestamp("2024-01-31 10:30:00.000001"), "2024-01-31 10:30:00.000001"),
        (pd.Timedelta(hours=30), "1 days 06:00:00"),
        (datetime.time(10, 30), datetime.time(10, 30)),
        (0.1 + 0.2, 0.1 + 0.2),
        (2**60 + 1, str(2**60 + 1)),
        (Decimal("1.00000000000000000001"), "1.00000000000000000001"),
        ("<r>a & b</r>", "<r>a & b</r>"),
        (True, True),
    ],
)
def test_workbook_holds_the_value(tmp_path, value, expected):
    write_frames([pd.DataFrame({"a": [value]})], tmp_path / "t.xlsx")
    assert openpyxl.load_workbook(tmp_path / "t.xlsx").active["A2"].value == expected


def test_workbook_cell_limit_counts_utf16_units(tmp_path):
    with pytest.raises(InputError, match="40000 UTF-16"):
        write_frames([pd.DataFrame({"a": ["\N{GRINNING FACE}" * 20_000]})], tmp_path / "t.xlsx")


@pytest.mark.parametrize("suffix", ["feather", "parquet"])
@pytest.mark.parametrize("first_chunk", [["b", None, "a"], [None]])
def test_categories_may_differ_between_frames(tmp_path, suffix, first_chunk):
    chunks, path = [first_chunk, [f"c{index}" for index in range(300)], ["a", "z"]], tmp_path / f"t.{suffix}"
    write_frames([pd.DataFrame({"a": pd.Categorical(pd.Series(chunk, dtype="str"))}) for chunk in chunks], path)
    column = getattr(pd, f"read_{suffix}")(path)["a"]
    assert [None if pd.isna(cell) else cell for cell in column] == [cell for chunk in chunks for cell in chunk]


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("tsv", "\t")])
def test_formulas_are_escaped_with_one_notice(tmp_path, dtype, suffix, separator):
    frame = pd.DataFrame({"=name": pd.Series([*FORMULAS, *NON_FORMULAS, None], dtype=dtype), "n": -1})
    with pytest.warns(Notice, match="--no-escape-formulas") as notices:
        write_frames([frame, frame], tmp_path / f"t.{suffix}")
    rows = [[cell, "-1"] for cell in [*(f"'{formula}" for formula in FORMULAS), *NON_FORMULAS, ""]]
    assert read_rows(tmp_path / f"t.{suffix}", separator) == [["'=name", "n"], *rows, *rows]
    assert len(notices) == 1


def test_formula_escaping_can_be_disabled(tmp_path):
    write_frames([pd.DataFrame({"=name": FORMULAS})], tmp_path / "t.csv", escape_formulas=False)
    assert read_rows(tmp_path / "t.csv") == [[cell] for cell in ["=name", *FORMULAS]]
