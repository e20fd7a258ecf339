"""Every public function, class and method has a valid numpydoc docstring whose examples run."""

import doctest
import inspect
import pkgutil

import pytest
from numpydoc.validate import validate

import bpformat as bp

DOCUMENTED_PATHS = [
    *(f"bpformat.{name}" for name in bp.__all__ if name != "__version__"),
    "bpformat.evaluation.score_by_size",
    "bpformat.evaluation.drawing.plot",
    "bpformat.probability.nodes.Node",
    "bpformat.probability.report.Report",
]
# Summary present; parameters match the signature and have types and descriptions; Returns and Yields present.
NUMPYDOC_CHECKS = {
    "GL06",
    "GL07",
    "GL08",
    "SS01",
    "PR01",
    "PR02",
    "PR03",
    "PR04",
    "PR07",
    "PR10",
    "RT01",
    "RT03",
    "YD01",
}


def list_public_paths():
    """List each export, and each public member of an exported class that bpformat defines."""
    for path in DOCUMENTED_PATHS:
        yield path
        exported = pkgutil.resolve_name(path)
        for name, member in inspect.getmembers(exported) if inspect.isclass(exported) else ():
            function = member.fget if isinstance(member, property) else member
            if not name.startswith("_") and getattr(function, "__module__", "").startswith("bpformat"):
                yield f"{path}.{name}"


@pytest.mark.parametrize("path", list(list_public_paths()))
def test_docstring_is_complete_and_its_examples_run(path, tmp_path, monkeypatch):
    assert [message for code, message in validate(path)["errors"] if code in NUMPYDOC_CHECKS] == []
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(pkgutil.resolve_name(path)), {}, path, None, None)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted > 0
    assert result.failed == 0
