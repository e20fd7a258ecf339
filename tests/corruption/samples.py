"""A small sample file of each kind."""

import shutil
from decimal import Decimal

import numpy as np
import polars as pl

import bpformat as bp
from bpformat.layouts.registry import open_dataset_file
from bpformat.shards import manifest, write_run
from bpformat.shards.shard_set import ShardSet
from tests.conftest import make_mixed_table

_BASE_KINDS = ("mapped", "keyed", "archive", "stacked", "classifier", "hdf5", "ercp", "shards", "exact", "generalizing")
LOSSLESS_KINDS = ("lossless_archive", "lossless_mapped", "lossless_hdf5", "lossless_ercp")
KINDS = (*_BASE_KINDS, *LOSSLESS_KINDS, "missing_labels", "field_metadata", "binned_tree", "blend")
FEATURES = ["size", "count", "color", "flag", "day"]
QUERY_ROWS = make_mixed_table(3, seed=1)[FEATURES]


def _build_table(row_count=24):
    table = make_mixed_table(row_count)
    table["seen"], table["born"] = table["day"].dt.tz_localize("Europe/Paris"), table["day"].dt.date
    return table.assign(
        key=[f"é{row}" for row in range(row_count)], note=table["color"], price=np.arange(row_count) / 4
    )


def _compress_sample(path, table, **options):
    options = {"target": "label", "trees": 2, "depth": 3, "threads": 1} | options
    role_columns = [options["target"], options.get("id"), *options.get("keep", ())]
    unused_columns = [name for name in table if name not in (*FEATURES, *role_columns)]
    bp.compress(table.drop(columns=unused_columns), path, **options).close()


def _compress_lossless_sample(path, table, layout):
    """Write a file with columns whose source types differ from their stored types."""
    kept = {
        "half": table["price"].astype("float16"),
        "decimal": [Decimal(row).scaleb(-2) for row in range(len(table))],
        "long": [Decimal(10**20 + row) for row in range(len(table))],
        "bytes": [key.encode() for key in table["key"]],
        "grade": table["color"].astype("category"),
    }
    _compress_sample(path, table.assign(**kept), layout=layout, lossless=True, id="key", keep=[*kept, "seen", "born"])


def _fit_deep_forest():
    table = _build_table()
    return bp.DeepForestClassifier([(2, 2), (2, 2)], random_state=0, n_jobs=1).fit(table[FEATURES], table["label"])


def create_sample(kind, directory):
    """Write a sample, and return the path to open and the file to corrupt. They differ only for shards."""
    path, table = directory / kind, _build_table()
    if kind == "mapped":  # Enough rows for its boxes to be stored.
        table = _build_table(130)
        _compress_sample(path, table[:120], target="price", task="regression")
        bp.append(path, table[120:], threads=1)
        bp.delete(path, [3, 125], threads=1)
        dataset_file = open_dataset_file(path)
        assert "boxes" in dataset_file.open_row_source().stored_segments[0].record["index"]
    elif kind == "keyed":
        _compress_sample(path, table[:20], id="key", keep=["note", "seen", "born"], class_weight="balanced")
        bp.append(path, table[20:], threads=1)
        bp.delete(path, ["é2"], threads=1)
    elif kind in ("archive", "hdf5"):
        _compress_sample(path, table, layout=kind, id="key", keep=["note", "price"])
    elif kind in LOSSLESS_KINDS:
        _compress_lossless_sample(path, table, kind.removeprefix("lossless_"))
    elif kind == "missing_labels":  # Extended chunks with stored codes.
        table["label"] = table["label"].mask(table.index % 5 == 2)
        _compress_sample(path, table, layout="archive", lossless=["size"], missing_labels="keep")
    elif kind == "field_metadata":
        frame = pl.from_pandas(table[[*FEATURES, "label"]]).with_columns(grade=pl.lit("b", pl.Enum(["b", "a"])))
        bp.compress(
            frame, path, target="label", keep="grade", lossless=True, trees=2, depth=3, layout="archive"
        ).close()
    elif kind == "blend":
        _compress_sample(path, _build_table(30), layout="archive", predictor="blend")
    elif kind == "ercp":
        _compress_sample(path, table, layout=kind, target="price", task="regression")
    elif kind == "stacked":
        bp.compress(
            table[[*FEATURES, "label"]], path, target="label", forest=_fit_deep_forest(), layout="archive"
        ).close()
    elif kind == "classifier":
        _fit_deep_forest().save(path)
    elif kind == "shards":
        return path, _write_shards(path, table)
    elif kind == "binned_tree":
        bp.ProbabilityTree.fit(table[[*FEATURES, "seen", "price"]], bins={"day": 2}, min_count=6).save(path)
    else:
        bp.ProbabilityTree.fit(table[FEATURES], bins={"size": 3}, min_count=1 if kind == "exact" else 3).save(path)
    return path, path


def _write_shards(directory, table):
    with write_run.begin_write_run(directory, overwrite=False) as run:
        paths = [run.get_shard_path(index, "archive") for index in range(2)]
        _compress_sample(paths[0], table, layout="archive")
        shutil.copy(*paths)
        run.commit(paths, ShardSet(paths, 1).commit_id)
    return directory / manifest.MANIFEST_NAME
