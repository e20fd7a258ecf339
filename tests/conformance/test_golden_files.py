import subprocess
import sys

from spec import reference_reader
from spec.reference_reader.container import Container
from tests.conformance.golden_files import DATASETS, ERRORS, EXPECTED, GOLDEN


def read_manifest(name):
    return Container((GOLDEN / name).read_bytes()).manifest


def test_golden_files_cover_optional_format_features():
    first, second = read_manifest("changed.bitpaths")["segments"]
    assert first["deleted"] and second["deleted"]
    assert "jump_rows" in first["ids"] and "picks" in first["labels"][0] and first["kept"][0]["type"] == "int8"
    [keyed] = read_manifest("keyed.bitpaths")["segments"]
    assert "boxes" in keyed["index"] and "lookup" in keyed["ids"]
    assert read_manifest("optional_keys.bitpaths")["segments"][0]["full"] is True
    assert read_manifest("erasing/shards.list")["erased"] == [[1, 3]]
    assert len(read_manifest("chunks.archive.bitpaths")["chunks"]) == 2
    assert len(read_manifest("stacked.bitpaths")["layers"]) == 2
    forest = reference_reader.read(GOLDEN / "imported.bitpaths").forest
    assert forest.sets and forest.nodes[0].number is not None


def test_every_golden_file_has_expected_results_and_total_size_is_small():
    paths = [path for path in GOLDEN.rglob("*") if path.is_file()]
    covered = {*DATASETS, *ERRORS, *(case.get(key) for case in EXPECTED.values() for key in ("ptree", "classifier"))}
    data_files = [path.relative_to(GOLDEN) for path in paths if path.suffix != ".json"]
    assert [path for path in data_files if path.as_posix() not in covered and path.parent.name not in covered] == []
    assert sum(path.stat().st_size for path in paths) < 600_000


def test_generator_script_overwrites_only_with_replace_flag(tmp_path):
    (existing := tmp_path / "exact.ptree").write_bytes(b"frozen")
    command = [
        sys.executable,
        GOLDEN.parents[2] / "tools" / "make_golden_files.py",
        "exact",
        "--output-directory",
        tmp_path,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "frozen" in result.stderr
    assert list(tmp_path.iterdir()) == [existing] and existing.read_bytes() == b"frozen"
    subprocess.run([*command, "--replace"], check=True)
    assert existing.read_bytes() != b"frozen" and (tmp_path / "exact.json").exists()
