import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main


@pytest.mark.parametrize(
    ("options", "arguments", "has_notice"),
    [({}, [], True), ({}, ["--columns", "y"], False), ({"lossless": True}, [], False), ({"lossless": ["a"]}, [], True)],
)
def test_export_reports_omitted_features(tmp_path, capsys, options, arguments, has_notice):
    table = pd.DataFrame({"a": [0.5, 1.5, 2.25] * 10, "b": [4.0, 1.5] * 15, "y": list("uvw") * 10})
    bp.compress(table, tmp_path / "file", target="y", **options).close()
    assert main(["export", str(tmp_path / "file"), *arguments]) == 0
    assert ("not stored exactly" in capsys.readouterr().err) == has_notice
