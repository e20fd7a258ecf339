import pytest

import bpformat as bp
from bpformat import cli


@pytest.mark.parametrize(("flags", "expected"), [([], "'=1+1"), (["--no-escape-formulas"], "=1+1")])
def test_flag_controls_formula_escaping(tmp_path, capsys, flags, expected):
    bp.compress({"x": [1, 2, 3], "note": ["=1+1", "-5", "+44 20"]}, tmp_path / "t.bitpaths", keep="note")
    assert cli.main(["decode", str(tmp_path / "t.bitpaths"), *flags]) == 0
    output = capsys.readouterr()
    assert {expected, "-5", "+44 20"} <= set(output.out.replace("\n", ",").split(","))
    assert ("--no-escape-formulas" in output.err) == (not flags)
