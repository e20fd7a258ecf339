"""An object appears whole or not at all, and is replaced only with `overwrite`."""

import json
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main
from tests._utils.storage.servers import drop_connection, make_error_response


@pytest.fixture
def multipart_path(tmp_path, monkeypatch):
    """A file that takes two parts of S3's minimum size."""
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda size, chunksize: 5 << 20)
    notes = [np.random.default_rng(seed).bytes(1 << 19).hex() for seed in range(11)]
    bp.compress({"x": range(11), "note": notes}, tmp_path / "large.bitpaths", keep="note", trees=2).close()
    return tmp_path / "large.bitpaths"


def test_existing_object_is_replaced_only_with_overwrite(s3, bucket, table, mapped_path):
    url = f"{bucket}/data.bitpaths"
    bp.compress(table, url, target="label", storage_options=s3.options)
    with pytest.raises(FileExistsError) as caught:
        bp.compress(table[:100], url, target="label", storage_options=s3.options)
    assert caught.value.filename == url
    assert s3.filesystem.cat_file(url) == mapped_path.read_bytes()
    assert bp.convert(url, url, overwrite=True, storage_options=s3.options).info()["layout"] == "archive"
    assert s3.list_keys(bucket) == ["data.bitpaths"]


def test_object_created_during_the_write_is_not_replaced(s3, bucket, mapped_path):
    def create_object_first(request, forward):
        if request.method == "PUT":
            s3.intercept = None
            s3.filesystem.pipe_file(f"{bucket}/data", b"other")
        return forward()

    s3.intercept = create_object_first
    with pytest.raises(FileExistsError):
        bp.convert(mapped_path, f"{bucket}/data", layout="mapped", storage_options=s3.options)
    assert s3.filesystem.cat_file(f"{bucket}/data") == b"other"


@pytest.mark.parametrize("fault", ["lost request", "lost response", "conflict"])
def test_upload_survives_a_transient_fault(s3, bucket, mapped_path, fault):
    def fail_first_upload(request, forward):
        if request.method != "PUT":
            return forward()
        s3.intercept = None
        if fault == "lost response":
            forward()
        else:
            request.get_data()
        if fault == "conflict":
            return make_error_response(409, "ConditionalRequestConflict")
        return drop_connection(request)

    s3.intercept = fail_first_upload
    bp.convert(mapped_path, f"{bucket}/data", layout="mapped", storage_options=s3.options)
    assert s3.filesystem.cat_file(f"{bucket}/data") == mapped_path.read_bytes()


def test_failed_multipart_upload_leaves_the_old_object(s3, bucket, multipart_path, tmp_path, monkeypatch):
    def fail_second_part(request, forward):
        if request.args.get("partNumber") != "2":
            return forward()
        request.get_data()
        return make_error_response(500, "InternalError")

    (staging_directory := tmp_path / "staging").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(staging_directory))
    s3.filesystem.pipe_file(url := f"{bucket}/data", b"old")
    s3.intercept = fail_second_part
    with pytest.raises(OSError, match="InternalError"):
        bp.convert(multipart_path, url, layout="mapped", overwrite=True, storage_options=s3.options)
    assert s3.filesystem.cat_file(url) == b"old"
    assert not s3.filesystem.list_multipart_uploads(bucket.removeprefix("s3://"))
    assert not list(staging_directory.glob(".*"))
    s3.intercept = None
    bp.convert(multipart_path, f"{bucket}/new", layout="mapped", storage_options=s3.options)
    assert s3.filesystem.cat_file(f"{bucket}/new") == multipart_path.read_bytes()


def test_writer_killed_during_the_upload_leaves_no_object(s3, bucket, tmp_path, monkeypatch):
    script = """
import json, sys, s3fs
from bpformat._utils.atomic_write import atomic_write
from bpformat._utils.storage import resolve_url
s3fs.core.calculate_chunksize = lambda size, chunksize: 5 << 20
with atomic_write(resolve_url(sys.argv[1], json.loads(sys.argv[2])), overwrite=False) as file:
    file.write(bytes(11 << 20))
"""
    is_killed = threading.Event()

    def kill_after_one_part(request, forward):
        response = forward()
        if "partNumber" in request.args:
            process.kill()
            is_killed.set()
        return response

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    s3.intercept = kill_after_one_part
    process = subprocess.Popen([sys.executable, "-c", script, f"{bucket}/data", json.dumps(s3.options)])
    assert process.wait(60) != 0
    assert is_killed.wait(10)
    assert s3.list_keys(bucket) == []


def test_writer_needs_no_permission_to_list(s3, bucket, mapped_path):
    def deny_missing_objects_and_listings(request, forward):
        response = forward()
        is_denied = response.status_code == 404 or "list-type" in request.args
        return make_error_response(403, "AccessDenied") if is_denied else response

    s3.intercept = deny_missing_objects_and_listings
    assert len(bp.convert(mapped_path, f"{bucket}/data", layout="mapped", storage_options=s3.options)) == 1500


def test_directory_is_not_replaced_by_a_file(s3, bucket, mapped_path):
    s3.filesystem.pipe_file(f"{bucket}/data/part", b"")
    for url in bucket, f"{bucket}/data", f"{bucket}/new/":
        with pytest.raises(IsADirectoryError):
            bp.convert(mapped_path, url, overwrite=True, storage_options=s3.options)


def test_http_is_read_only(http, mapped_path):
    with pytest.raises(OSError, match="Read-only"):
        bp.convert(mapped_path, f"{http.endpoint}/data")


def test_estimators_save_and_load(s3, bucket, table):
    features, labels = table[["size", "count"]], table["label"]
    for index, estimator in enumerate([bp.BitpathsClassifier(trees=3), bp.DeepForestClassifier([(3, 2), (2, 2)])]):
        estimator.fit(features, labels).save(f"{bucket}/{index}", storage_options=s3.options)
        loaded = type(estimator).load(f"{bucket}/{index}", storage_options=s3.options)
        np.testing.assert_array_equal(loaded.predict_proba(features), estimator.predict_proba(features))


def test_commands_read_and_write_urls(s3, bucket, table, capsys):
    s3.filesystem.pipe_file(f"{bucket}/table.csv", table.to_csv(index=False).encode())
    options = ["--storage-options", f"endpoint_url={s3.endpoint}", "anon=false", json.dumps(s3.options)]
    for command in (
        f"compress {bucket}/table.csv -t label --trees 5 -o {bucket}/a.bitpaths",
        f"compress {bucket}/table.csv -t label --forest {bucket}/a.bitpaths -o {bucket}/b.h5",
        f"predict {bucket}/b.h5 {bucket}/table.csv -o {bucket}/predicted.csv",
        f"export {bucket}/a.bitpaths -o {bucket}/labels.parquet",
        f"info {bucket}/a.bitpaths",
        f"verify {bucket}/a.bitpaths {bucket}/b.h5",
    ):
        assert main([*command.split(), *options]) == 0, command
    assert capsys.readouterr().out.endswith(f"{bucket}/b.h5: ok\n")
    with s3.filesystem.open(f"{bucket}/predicted.csv") as file:
        expected = bp.open(f"{bucket}/a.bitpaths", storage_options=s3.options).predict(table)
        assert pd.read_csv(file).iloc[:, -1].tolist() == expected.tolist()
    with s3.filesystem.open(f"{bucket}/labels.parquet") as file:
        assert pd.read_parquet(file)["label"].tolist() == table["label"].tolist()
    assert main(["decode", f"{bucket}/a.bitpaths", "-o", f"{bucket}/predicted.csv", *options]) == 1
    assert f"{bucket}/predicted.csv exists" in capsys.readouterr().err
    assert main(["compress", f"{bucket}/*.csv", "-o", f"{bucket}/table.csv", "--overwrite", *options]) == 1
    assert "is an input" in capsys.readouterr().err


def test_probability_trees_use_urls(s3, bucket, table, capsys):
    rows, options = table[["color", "flag", "label"]], {"storage_options": s3.options}
    table_url, url = f"{bucket}/rows.parquet", f"{bucket}/tree.ptree"
    s3.filesystem.pipe_file(table_url, rows.to_parquet())
    local = bp.ProbabilityTree.fit(rows)
    bp.ProbabilityTree.fit(table_url, **options).save(url, **options)
    with pytest.raises(FileExistsError):
        local.save(url, **options)
    with s3.filesystem.open(url) as file:
        for tree in bp.ProbabilityTree.load(url, **options), bp.open(url, **options), bp.open(file):
            pd.testing.assert_frame_equal(tree.sample(50, seed=0), local.sample(50, seed=0))
    assert str(local.compare(table_url, table_url, **options)) == str(local.compare(rows, rows))
    [image] = local.draw(f"{bucket}/tree.svg", depth=1, **options)[:1]
    assert b"<svg" in s3.filesystem.cat_file(str(image))
    assert main(["info", url, "--json", "--storage-options", json.dumps(s3.options)]) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] == s3.filesystem.size(url)
