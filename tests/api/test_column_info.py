import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main
from bpformat.layouts.registry import open_dataset_file, write_dataset_file
from bpformat.typing import LAYOUTS
from tests.conformance.golden_files import GOLDEN


def get_columns(path):
    with bp.open(path) as dataset:
        return {column["name"]: column for column in dataset.info()["columns"]}


def count_classes(labels):
    return sorted(map(list, labels.value_counts().items()))


def write_without_summaries(source_path, output_path):
    with open_dataset_file(source_path) as file:
        source = file.open_row_source()
        metadata = replace(source.metadata, columns=())
        write_dataset_file(output_path, "archive", metadata, source.iter_batches(), overwrite=False, threads=1)
    return output_path


def test_info_lists_every_source_column_in_every_layout(table, tmp_path):
    source = table.assign(key=table.index, secret=1, note="n", essay=[f"text {index}" for index in table.index])
    source = source[source.columns[::-1]]
    with pytest.warns(bp.Notice, match="free text"):
        bp.compress(source, tmp_path / "file", target="label", id="key", keep="note", drop="secret").close()
    columns = get_columns(tmp_path / "file")
    assert list(columns) == list(source)
    roles = ["dropped", "kept", "dropped", "id", "target", *["feature"] * 5]
    assert [column["role"] for column in columns.values()] == roles
    assert [name for name, column in columns.items() if column["lossless"]] == ["note", "key", "label"]
    assert "free text" in columns["essay"]["reason"] and "drop=" in columns["secret"]["reason"]
    assert [columns[name]["dtype"] for name in ("size", "count", "color")] == ["float64", "int64", "text"]
    assert columns["size"]["missing_rate"] == table["size"].isna().mean()
    assert columns["size"]["quantiles"][1:4] == pytest.approx(table["size"].quantile([0.25, 0.5, 0.75]), abs=0.05)
    assert abs(pd.Timestamp(columns["day"]["quantiles"][2]) - table["day"].median()) < pd.Timedelta(days=3)
    assert columns["color"]["category_counts"] == count_classes(table["color"])
    assert columns["label"]["class_counts"] == count_classes(table["label"])
    assert set(columns["key"]) == set(columns["note"]) == {"name", "dtype", "role", "lossless"}
    for layout in LAYOUTS:
        bp.convert(tmp_path / "file", tmp_path / layout, layout=layout).close()
        assert json.loads(json.dumps(get_columns(tmp_path / layout))) == columns


def test_class_counts_follow_updates_and_statistics_do_not(table, new_rows, tmp_path):
    path = tmp_path / "file"
    bp.compress(table, path, target="label").close()
    original = get_columns(path)
    bp.append(path, new_rows)
    labels = pd.concat([table["label"], new_rows["label"]], ignore_index=True)
    assert get_columns(path)["label"]["class_counts"] == count_classes(labels)
    bp.delete(path, labels.index[labels == "mid"])
    assert get_columns(path)["label"]["class_counts"] == count_classes(labels[labels != "mid"])
    bp.compact(path)
    columns = get_columns(path)
    assert columns.pop("label")["class_counts"] == count_classes(labels[labels != "mid"])
    assert columns.items() <= original.items()


def test_shards_sum_their_class_counts(table, new_rows, mapped_path, tmp_path):
    bp.compress(new_rows, tmp_path / "second", target="label", forest=bp.open(mapped_path).forest).close()
    columns = get_columns([mapped_path, tmp_path / "second"])
    assert columns["label"]["class_counts"] == count_classes(pd.concat([table, new_rows])["label"])
    assert get_columns(tmp_path / "second")["size"]["missing_rate"] == new_rows["size"].isna().mean()


def test_quantiles_copy_no_rare_value(tmp_path):
    values = np.append(np.random.default_rng(0).normal(size=200), [1e6, -987654.321])
    bp.compress({"x": values}, tmp_path / "file").close()
    with open_dataset_file(tmp_path / "file") as file:
        [column] = file.open_row_source().metadata.columns
    assert not {*column.statistics.quantiles} & {*values}
    assert 1 < max(map(abs, column.statistics.quantiles)) < 3


@pytest.mark.parametrize("shape", [(30, 3), (400, 40), (400, 150), (300, 1000)])
def test_archive_grows_by_at_most_3_percent_or_1_kb(shape, tmp_path):
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.lognormal(size=shape) * rng.lognormal(0, 3, shape[1])).add_prefix("column ")
    source = features.mask(rng.random(shape) < 0.1).assign(label=rng.choice(["a", "b"], shape[0]))
    size = bp.compress(source, tmp_path / "file", target="label", layout="archive").info()["bytes"]
    base_size = write_without_summaries(tmp_path / "file", tmp_path / "base").stat().st_size
    assert 0 < size - base_size <= max(1000, 0.03 * base_size)
    assert list(get_columns(tmp_path / "file")) == list(source)


def test_file_without_summaries_lists_the_columns_that_it_names():
    assert list(get_columns(GOLDEN / "tiny.bitpaths").values()) == [
        {"name": "size", "dtype": "float64", "role": "feature", "lossless": False},
        {"name": "colour", "dtype": "text", "role": "feature", "lossless": False},
        {"name": "label", "dtype": "text", "role": "target", "lossless": True},
    ]


def test_representations_name_the_target_and_escape_html(tmp_path):
    source = {"<b>x": ["<i>", "&"] * 10, "<script>": ["<u>", "b", "b", "b"] * 5}
    dataset = bp.compress(source, tmp_path / "file", target="<script>", layout="archive")
    assert "20 rows, classification of '<script>', archive" in repr(dataset)
    html = dataset._repr_html_()
    assert all(tag not in html and f"&lt;{tag[1:-1]}&gt;" in html for tag in ("<b>", "<i>", "<u>", "<script>"))


def test_command_line_leads_with_size_and_suggests_archive(table, tmp_path, capsys):
    table.to_csv(tmp_path / "table.csv", index=False)
    for layout in "mapped", "archive":
        main(["compress", str(tmp_path / "table.csv"), "-t", "label", "-o", str(tmp_path / layout), "--layout", layout])
        summary = capsys.readouterr().err.splitlines()[0]
        assert summary.index("than its") < summary.index("rows") < summary.index("paper")
        assert ("--layout archive" in summary) == (layout == "mapped")
    assert (tmp_path / "archive").stat().st_size < (tmp_path / "mapped").stat().st_size / 2
    main(["info", str(tmp_path / "archive"), "--columns", "--json"])
    info = json.loads(capsys.readouterr().out)
    assert set(info["columns"]["size"]) == {"pinned", "bounded", "untested"}
    assert [column["name"] for column in info["source_columns"]] == list(table)


def test_info_shows_class_counts_without_heavy_imports(table, mapped_path):
    script = "import sys; from bpformat.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "info", mapped_path], text=True)
    assert f"low: {(table['label'] == 'low').sum()}" in output
    assert not {"numba", "pandas", "pyarrow"} & set(output.split())
