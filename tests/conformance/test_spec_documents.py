"""The examples, indexes and limits in `spec/` agree with the golden files and the library."""

import json
import re

import pytest

from bpformat._utils import limits
from spec.reference_reader import read
from spec.reference_reader.container import Container
from spec.reference_reader.values import unpack_array
from tests.conformance.golden_files import EXPECTED, GOLDEN

ROOT = GOLDEN.parents[2]
TINY = GOLDEN / "tiny.bitpaths"


def read_document(name):
    return (ROOT / "spec" / name).read_text(encoding="utf-8")


def find_in_document(name, pattern):
    return re.findall(pattern, read_document(name), re.MULTILINE)


def find_code_blocks(name, language):
    return find_in_document(name, rf"(?s)^```{language}\n(.*?)^```")


def test_example_lists_every_byte_of_tiny_file():
    data, row_pattern = b"", r"^\| (\d+) \| `([0-9A-F ]+)`(?: \N{MULTIPLICATION SIGN} (\d+))? \|"
    for offset, hex_digits, repeat_count in find_in_document("example.md", row_pattern):
        assert int(offset) == len(data)
        data += bytes.fromhex(hex_digits) * int(repeat_count or 1)
    assert data == TINY.read_bytes()


def test_example_shows_records_and_codes_of_tiny_file():
    container = Container(TINY.read_bytes())
    depth, arrays = container.read_record(container.manifest["forest"])
    types = dict(find_in_document("mapped.md", r"^\| `(\w+)` \| (u?int\d+|float64) \|"))
    forest = [depth, {name: unpack_array(data, types[name]) for name, data in arrays.items()}]
    records = json.loads(json.dumps([container.manifest, container.read_record(container.manifest["schema"]), forest]))
    assert list(map(json.loads, find_code_blocks("example.md", "json"))) == records
    assert find_in_document("example.md", r"`([01]{4})` \|$") == [row.code for row in read(TINY).rows]


def test_reference_reader_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    [example] = find_code_blocks("conformance.md", "python")
    exec(example, {})


def test_every_document_and_case_is_indexed():
    names = [path.name for path in (ROOT / "spec").glob("*.md") if path.name != "README.md"]
    assert [name for name in names if f"]({name})" not in read_document("README.md")] == []
    assert [case for case in EXPECTED if f"`{case}`" not in read_document("conformance.md")] == []


@pytest.mark.parametrize(
    ("quantity", "limit"),
    [
        ("Depth", limits.MAX_DEPTH),
        ("Trees", limits.MAX_TREES),
        ("Nodes", limits.MAX_NODES),
        ("Columns", limits.MAX_COLUMNS),
        ("A manifest", limits.MAX_MANIFEST_BYTES),
        ("Any other packed record", limits.MAX_UNPACKED_BYTES),
    ],
)
def test_documented_limit_equals_library_limit(quantity, limit):
    [(base, exponent)] = find_in_document("README.md", rf"^\| {quantity}[^|]*\| ([\d,]+)(?:\^(\d+))?")
    assert int(base.replace(",", "")) ** int(exponent or 1) == limit
