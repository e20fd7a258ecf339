"""A cell in a late block of a CSV file decides the type of an exactly stored column."""

import pytest

import bpformat as bp

ROW_COUNT = 3000
PADDING = "p" * 200  # Gives the file several blocks.


@pytest.mark.parametrize("option", [{"keep": "value"}, {"lossless": True}], ids=["kept", "lossless"])
@pytest.mark.parametrize(
    ("cell", "last_cell", "expected"),
    [
        ("12", "007", ["12", "007"]),
        ("1.50", "0.12345678901234567891", ["1.50", "0.12345678901234567891"]),
        ("1.50", "-2", [1.5, -2.0]),
        ("12", "-0.5", [12.0, -0.5]),
        ("1.234", "1.234,5", [1234.0, 1234.5]),
    ],
)
def test_last_cell_decides_type(tmp_path, option, cell, last_cell, expected):
    cells = [cell] * (ROW_COUNT - 1) + [last_cell]
    rows = (f"{index % 7};{value};{PADDING}\n" for index, value in enumerate(cells))
    (tmp_path / "table.csv").write_text("x;value;padding\n" + "".join(rows))
    dataset = bp.compress(tmp_path / "table.csv", tmp_path / "table.bitpaths", drop="padding", trees=1, **option)
    assert dataset.to_pandas("value")["value"].iloc[[0, -1]].tolist() == expected
