"""CSV output equals that of pandas, and neither reading nor writing a query's CSV imports pandas."""

import datetime
import decimal
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bpformat.tables.io.delimited_writer import write_delimited

TEXTS = ["a", "", None, 'say "a"', "a,b", "a\tb", "a\nb", "a\rb", " é "]
TIMES = pd.to_datetime(["2024-01-31 10:30:00.5", None, "1900-01-01 00:00:00.0"])
COLUMNS = {
    "int": pd.Series([-1, 0, 2**63 - 1]),
    "uint": pd.Series([2**64 - 1], dtype="uint64"),
    "bool": pd.Series([True, False]),
    "float": pd.Series([0.0, -0.0, 1.0, 0.1 + 0.2, 1e-4, 1e-5, 1e10, 1e16, np.inf, -np.inf, np.nan]),
    "float32": pd.Series([0.1, 1e-4, 999_999, 1e6, 1.5e7, np.nan], dtype="float32"),
    "float16": pd.Series([0.1, 0, 2048, np.nan], dtype="float16"),
    **{dtype: pd.Series(TEXTS, dtype=dtype) for dtype in ("str", "string", "object", "category")},
    "Int64": pd.Series([2**60 + 1, None], dtype="Int64"),
    "Float64": pd.Series([1, 0.1, None], dtype="Float64"),
    "Float32": pd.Series([1, 0.1, None], dtype="Float32"),
    "boolean": pd.Series([True, None, False], dtype="boolean"),
    "integer categories": pd.Series([2**60 + 1, 2]).astype("category").reindex(range(3)),
    "timestamp": pd.Series(TIMES),
    "midnight": pd.Series(TIMES.normalize()),
    "zone": pd.Series(TIMES.tz_localize("Europe/Paris")),
    "duration": pd.Series(TIMES - TIMES[0]),
    "date": pd.Series([datetime.date(2024, 1, 31), None]),
    "time": pd.Series([datetime.time(10, 30), None]),
    "decimal": pd.Series([decimal.Decimal("1.50"), None]),
}


def format_frames(frames, separator=",") -> str:
    file = io.BytesIO()
    write_delimited(frames, file, separator, escape_formulas=False)
    return file.getvalue().decode()


def format_with_pandas(frame: pd.DataFrame, separator=",") -> str:
    return frame.to_csv(sep=separator, index=False, lineterminator="\n")


@pytest.mark.parametrize("name", COLUMNS)
def test_single_column_matches_pandas(name):
    frame = COLUMNS[name].to_frame(name)
    assert format_frames([frame]) == format_frames([pa.table(frame)]) == format_with_pandas(frame)


@pytest.mark.parametrize("separator", [",", "\t"])
def test_interleaved_columns_match_pandas(separator):
    rng = np.random.default_rng(0)
    columns = [column.take(np.arange(20) % len(column)).array for column in COLUMNS.values()] * 2
    frame = pd.DataFrame({f'"{index}",': columns[index] for index in rng.permutation(len(columns))})
    expected = format_with_pandas(pd.concat([frame, frame]), separator)
    assert format_frames([frame[:0], frame, pa.table(frame)], separator) == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_floats_match_pandas(dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(4000) * 10.0 ** rng.integers(-8, 18, 4000)
    frame = pd.DataFrame({"a": values, "b": values.round(), "c": values.round(2)}, dtype=dtype)
    assert format_frames([frame]) == format_with_pandas(frame)


def test_query_csv_imports_no_pandas(tmp_path):
    (tmp_path / "in.csv").write_text(
        'x,text,flag,day\n"1,200.5",a,yes,2024-01-31\n# comment\nNA,?,no,\nx,text,flag,day\n3,"b\nc",,2024-02-01\n'
    )
    script = """
import sys, numpy as np, pyarrow as pa
from bpformat.tables.arrays import from_numpy, from_strings
from bpformat.tables.feature import Feature
from bpformat.tables.field import Field
from bpformat.tables.io.writers import write_frames
from bpformat.tables.schema import Schema
schema = Schema((Feature(Field("x", "float64")), Feature(Field("text", "text"), ("a",)),
    Feature(Field("flag", "bool")), Feature(Field("day", "date"), bin_edges=np.array([19753]))))
[matrix] = schema.iter_matrices("in.csv")
write_frames([pa.table([*map(from_numpy, matrix.T), from_strings(["=1", None, ","])], list("abcde"))], None)
assert "pandas" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout == 'a,b,c,d,e\n1200.5,0.0,1.0,0.0,\'=1\n,,0.0,,\n3.0,,,1.0,","\n'
