"""The examples in the README and docs run, their links resolve, and the API reference is complete."""

import pkgutil
import re
import shlex
from pathlib import Path

import pytest

import bpformat as bp
from bpformat.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language_pattern):
    return re.findall(rf"^```{language_pattern}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "(?:python|console)")], ids=lambda page: page.name
)
def test_every_example_runs(page, tmp_path, monkeypatch):
    """The Python blocks run first, in one namespace, because they may create the files that the commands read."""
    monkeypatch.chdir(tmp_path)
    script = "\n".join(extract_code_blocks(page, "python"))
    exec(compile(script, str(page), "exec"), {"__name__": "__main__"})
    for command in re.findall(r"^\$ bpformat (.*)", "".join(extract_code_blocks(page, "console")), re.MULTILINE):
        assert main(shlex.split(command, comments=True)) == 0, command


def list_anchors(page):
    """Return the anchor of each heading, as GitHub and MyST derive it."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("spec/*.md"))], ids=lambda page: page.name
)
def test_every_link_target_exists(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target), path


def test_api_reference_lists_every_export_and_only_existing_objects():
    source = "".join(page.read_text() for page in ROOT.glob("docs/api/*.rst"))
    documented_paths = set(re.findall(r"^\.\. (?:auto\w+|py:data):: (\S+)", source, re.MULTILINE))
    assert {f"bpformat.{name}" for name in bp.__all__} - documented_paths == set()
    for path in documented_paths:
        pkgutil.resolve_name(path)
