import pytest

from bpformat.cli import main


@pytest.mark.parametrize("name", ["user id=7", "it's id=7", "a header=True"])
def test_quoted_text_is_not_translated(tmp_path, capsys, name):
    (tmp_path / "table.csv").write_text("x,y\n1,a\n2,b\n")
    assert main(["compress", str(tmp_path / "table.csv"), "-t", name, "-o", str(tmp_path / "data.bitpaths")]) == 1
    assert repr(name) in capsys.readouterr().err
