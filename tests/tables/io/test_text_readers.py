import csv
import datetime
import io
import random
import sys

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

import bpformat as bp
from bpformat.tables.inference.columns import read_typed_columns
from bpformat.tables.io import text

ROWS = "".join(f"{index},{index % 7}.5,{'pq'[index % 2]}\n" for index in range(20))
WIDE_ROWS = ROWS.replace("\n", ",1\n") * 2


@pytest.fixture(params=["one block", "many blocks"])
def block_size(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(text, "_FIRST_BLOCK_CHARACTERS", 1)
        monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 1)
        monkeypatch.setattr(text, "_WIDE_BLOCK_ROWS", 0)


@pytest.fixture
def write_text(tmp_path):
    def write_contents(contents, name="t.csv"):
        (tmp_path / name).write_text(contents, encoding="utf-8", newline="")
        return tmp_path / name

    return write_contents


@pytest.fixture
def write_sheet(tmp_path):
    def write_rows(rows, merged_ranges=()):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        for merged_range in merged_ranges:
            workbook.active.merge_cells(merged_range)
        workbook.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return write_rows


def read_columns(path, **options):
    fields, arrays = read_typed_columns(bp.read_table(path, **options))
    return {field.name: array.to_pylist() for field, array in zip(fields, arrays, strict=True)}


@pytest.mark.parametrize(
    ("contents", "line_number"),
    [
        (f"a,b,y\n{ROWS}a,b,y,c\n{WIDE_ROWS}", 22),
        (f"a,b,y\n1,2,p\na,b,y,c\n{WIDE_ROWS}", 3),
        (f"a,b,y\n{ROWS}{WIDE_ROWS}", 1),
        (f"1,2\n{WIDE_ROWS}", 1),
        (f"a,b\np,q\nr,s\na,b,y,c\n{WIDE_ROWS}", 4),
        (f"a,b,y,c\n{WIDE_ROWS}a,b,y\n{ROWS}", 42),
        (f"a,b,y\n{ROWS}#12,5\n{ROWS}", 22),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_row_of_another_width_is_an_error_with_its_line(write_text, contents, line_number, line_ending):
    with pytest.raises(bp.InputError, match=rf"line {line_number}\b"):
        read_columns(write_text(contents.replace("\n", line_ending)))


def test_line_number_counts_blank_lines_and_quoted_line_breaks(write_text, block_size):
    with pytest.raises(bp.InputError, match="line 46 "):
        read_columns(write_text(f'Title\n\na,b,y\n{ROWS}1,2,"p\nq"\n{ROWS}1,2\n'))


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize(("last_index", "last_name"), [(39, 'pipe 12"'), (10, 'pipe 12"'), (39, '"Other'), (39, "x")])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_stray_quotes_never_merge_records(write_text, separator, last_index, last_name, position):
    names = [{9: '"Best buy', last_index: last_name}.get(index, "item") for index in range(60)]
    rows = [["a", "b"], *([str(index), "p"] for index in range(60))]
    for row, name in zip(rows, ["name", *names], strict=True):
        row.insert(position, name)
    path = write_text("".join(separator.join(row) + "\n" for row in rows))
    with pytest.raises(bp.InputError, match=r"line 11 .*quoting=False"):
        read_columns(path)
    assert read_columns(path, quoting=False)["name"] == names


def test_explicit_quoting_accepts_a_cell_that_resembles_records(write_text):
    assert read_columns(write_text('a,b\nx,"p\nq,r"\ny,z\n'), quoting=True)["b"] == ["p\nq,r", "z"]


@pytest.mark.parametrize("trailer", ["", "# comment\n"])
def test_cells_written_by_the_csv_module_round_trip(write_text, block_size, trailer):
    generator, stream = random.Random(0), io.StringIO()
    cells = ["x" + "".join(generator.choices(["a", '"', ",", "\r\n", "\n", " "], k=5)) + "x" for _ in range(40)]
    csv.writer(stream).writerows([("n", "note", "m"), *((1, cell, 2) for cell in cells)])
    assert read_columns(write_text(stream.getvalue() + trailer))["note"] == cells


@pytest.mark.parametrize("cell", ["one\r\ntwo", "x" * 200_000, "x\n" * 20_000 + "x" * 5_000_000], ids=range(3))
def test_kept_cell_is_unchanged(write_text, tmp_path, cell):
    path = write_text(f'a,b,note\r\n1,2,"{cell}"\r\n{ROWS}')
    bp.compress(path, tmp_path / "t.bitpaths", keep="note")
    assert bp.open(tmp_path / "t.bitpaths").kept["note"].tolist()[:2] == [cell, "p"]


def test_empty_record_counts_unless_it_is_trailing(write_text, block_size):
    columns = read_columns(write_text(f"a,b,y\n{ROWS}\n,,\n  \n,,\n{ROWS},,\n\n,,\n"))
    assert columns["a"] == [*range(20), None, None, *range(20)]


def test_query_has_one_result_per_record(write_text, tmp_path):
    bp.compress(write_text(f"a,b,y\n{ROWS},,\n{ROWS}"), tmp_path / "t.bitpaths", target="y")
    dataset, path = bp.open(tmp_path / "t.bitpaths"), write_text("a,b\n1,1.5\n,\n2,2.5\n3,3.5\n", "query.csv")
    assert len(dataset) == 40
    assert dataset.predict(path).tolist() == dataset.predict(pd.read_csv(path)).tolist()


def test_true_and_false_labels_are_booleans(write_text, tmp_path):
    path = write_text("a,b,y\n" + ROWS.replace("p", "TRUE").replace("q", "FALSE"))
    bp.compress(path, tmp_path / "t.bitpaths", target="y")
    bp.append(tmp_path / "t.bitpaths", {"a": [1, 2], "b": [1.5, 2.5], "y": [True, False]})
    assert bp.open(tmp_path / "t.bitpaths").predict_proba({"a": [1], "b": [1.5]}).shape == (1, 2)


@pytest.mark.parametrize("totals", ["380,134,Total\n", ",,\nTotal,134.0,\n,,\n", "380,134,\n", "380,134,Yhteensä\n"])
@pytest.mark.parametrize("is_pipe", [False, True])
def test_totals_row_is_skipped(write_text, monkeypatch, totals, is_pipe):
    path = write_text(f"a,b,y\n{ROWS}{ROWS}{totals}")
    monkeypatch.setattr(text, "_FIRST_BLOCK_CHARACTERS", 1)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    with pytest.warns(bp.Notice, match="totals"):
        assert read_columns("-" if is_pipe else path)["a"] == [*range(20)] * 2


@pytest.mark.parametrize("last_row", ["191,68,Total\n", "190,67,p\n", "500,500,\n"])
def test_last_row_that_is_not_totals_is_data(write_text, block_size, last_row):
    assert read_columns(write_text(f"a,b,y\n{ROWS},,\n{last_row}"))["a"] == [*range(20), None, int(last_row[:3])]


def test_totals_row_of_a_sheet_is_skipped(write_sheet):
    with pytest.warns(bp.Notice, match="totals"):
        assert read_columns(write_sheet([["y", "a"], ["p", 0.1], ["q", 0.2], ["Total", 0.3]]))["y"] == ["p", "q"]


@pytest.mark.parametrize("units", ["grams,meters,", "$,-,", "[kg],,[name]"])
def test_units_row_is_skipped(write_text, units):
    with pytest.warns(bp.Notice, match="units in line 2"):
        assert read_columns(write_text(f"a,b,y\n{units}\n{ROWS}"))["a"] == [*range(20)]


@pytest.mark.parametrize("first_row", ["inf,-inf,", "unknown,unknown,p", "NA,NA,"])
def test_first_record_is_not_mistaken_for_units(write_text, first_row):
    assert len(read_columns(write_text(f"a,b,y\n{first_row}\n{ROWS}"))["a"]) == 21


def test_fullwidth_digits_are_numbers(write_text):
    assert read_columns(write_text("a,b\n1,2\n\uff11\uff0e\uff15,3\n"))["a"] == [1, 1.5]


def test_header_is_a_row_index(write_text, write_sheet):
    rows = [[], ["note", "by", "me"], ["a", "b", "y"], [1, 2, "p"]]
    for path in (write_sheet(rows), write_text("".join(",".join(map(str, row)) + "\n" for row in rows))):
        assert read_columns(path, header=2) == {"a": [1], "b": [2], "y": ["p"]}
        with pytest.raises(bp.InputError, match="row 9"):
            read_columns(path, header=9)
    assert read_columns(write_text("1,2\n3,4\n"), header=0) == {"1": [3], "2": [4]}


def test_merged_cells_are_filled(write_sheet):
    rows = [["Title"], ["y", "a", "b"], ["p", 1, 2], [None, 3, None], ["q", 5, 6], ["A note"]]
    columns = read_columns(write_sheet(rows, ["A1:C1", "A3:A4", "B4:C4", "A6:C6"]))
    assert columns == {"y": ["p", "p", "q"], "a": [1, 3, 5], "b": [2, 3, 6]}


def test_formula_needs_a_calculated_value(write_sheet, tmp_path):
    def write_formula(value):
        with xlsxwriter.Workbook(tmp_path / "formula.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            sheet.write_row(0, 0, ["a", "b"])
            sheet.write_number("A2", 2)
            sheet.write_formula("B2", "=A2*2", None, value)
        return tmp_path / "formula.xlsx"

    for path in (write_sheet([["a", "b"], [2, "=A2*2"]]), write_formula(0)):
        with pytest.raises(bp.InputError, match=r"B2 .* never calculated"):
            read_columns(path)
    assert read_columns(write_formula(4))["b"] == [4]


@pytest.mark.parametrize(
    ("declaration", "cell", "expected"),
    [
        ("integer", "1.75", 1.75),
        ("numeric", str(2**60 + 1), 2**60 + 1),
        ("integer [1,10]", "7", 7),
        ('date "dd/MM/yyyy"', "01/02/2024", datetime.date(2024, 2, 1)),
        ("date \"yyyyMMdd'T'HH:mm\"", "20240201T10:30", datetime.datetime(2024, 2, 1, 10, 30)),
        ("date", "2024-02-01T10:30:00", datetime.datetime(2024, 2, 1, 10, 30)),
    ],
)
def test_arff_value_is_exact(write_text, declaration, cell, expected):
    path = write_text(f"@relation r\r\n@attribute\t'a b'\t{declaration}\r\n@data\r\n{cell}\r\n?\r\n", "t.arff")
    assert read_columns(path) == {"a b": [expected, None]}


def test_libsvm_integers_are_exact(write_text):
    large = 2**60 + 1
    path = write_text(f"+{large} 1:0.5 2:{large} # 2:1\r\n\r\n-1 1:2\r\n", "t.libsvm")
    assert read_columns(path) == {"1": [0.5, 2], "2": [large, 0], "target": [large, -1]}
