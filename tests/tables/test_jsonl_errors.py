"""JSON Lines that are not strictly JSON."""

import pytest

import bpformat as bp
from bpformat.tables.inference.columns import read_typed_columns


def test_nan_outside_strings_is_missing(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"x": NaN, "v": "a \\" NaN"}\n{"x": 1.5, "v": NaN}\n')
    assert [column.to_pylist() for column in read_typed_columns(path)[1]] == [[None, 1.5], ['a " NaN', None]]


@pytest.mark.parametrize("line", ["// note", '{"x": 2,}'])
def test_invalid_line_is_quoted(tmp_path, line):
    (path := tmp_path / "a.jsonl").write_text(f'{{"x": 1}}\n{line}\n')
    with pytest.raises(bp.InputError, match="which is not a JSON object") as error:
        bp.read_table(path)
    assert line in str(error.value)
