"""The Unicode forms of one label are one class."""

import bpformat as bp

COMPOSED, DECOMPOSED = "dur\u00e9e", "dure\u0301e"


def test_unicode_forms_are_one_class(tmp_path):
    path, labels = tmp_path / "a.bitpaths", [COMPOSED, DECOMPOSED, "b", "b"] * 5
    bp.compress({"x": range(20), "y": labels}, path, target="y").close()
    bp.append(path, {"x": [3], "y": [DECOMPOSED]})
    with bp.open(path) as dataset:
        assert dataset.classes.tolist() == ["b", COMPOSED]
        assert dataset.labels.tolist() == [*labels, DECOMPOSED]
        assert dataset.predict_proba({"x": [3]}, 21).tolist() == [[10 / 21, 11 / 21]]
