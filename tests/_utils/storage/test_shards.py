"""Directories of shards by URL: Dask workers, and appends that commit the shard list conditionally."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import bpformat as bp
from bpformat.cli import main
from tests._utils.storage.servers import drop_connection, make_error_response


def make_rows(start, stop):
    return pd.DataFrame({"key": range(start, stop), "x": np.arange(start, stop) % 7, "y": "a"})


def create_directory(s3, bucket, **options):
    """Create a directory that has one file of 10 rows and no shard list."""
    url, options = f"{bucket}/data", options or {"keep": "key"}
    bp.compress(make_rows(0, 10), f"{url}/first.bitpaths", trees=2, drop="y", storage_options=s3.options, **options)
    return url


def read_keys(s3, url):
    with bp.open(url, storage_options=s3.options) as dataset:
        return dict(zip(dataset.ids.tolist(), dataset.to_pandas()["key"], strict=True))


def intercept_commit(s3, respond):
    """Replace the handling of the next conditional replacement of a shard list."""

    def intercept(request, forward):
        if not (request.path.endswith("shards.list") and "If-Match" in request.headers):
            return forward()
        s3.intercept = None
        return respond(request, forward)

    s3.intercept = intercept


def test_workers_write_and_search_by_url(s3, bucket, http, tmp_path, table, new_rows):
    from distributed import Client

    (tmp_path / "tables").mkdir()
    for index in range(3):
        table[index::3].to_parquet(tmp_path / "tables" / f"{index}.parquet", index=False)
    s3.filesystem.put(str(tmp_path / "tables"), f"{bucket}/tables", recursive=True)
    url, options = f"{bucket}/data", {"target": "label", "trees": 5}
    with Client(n_workers=2, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as client:
        local = bp.compress(tmp_path / "tables", tmp_path / "data", client=client, **options)
        options |= {"client": client, "storage_options": s3.options}
        remote = bp.compress(f"{bucket}/tables", url, **options)
        expected = local.predict_proba(new_rows), local.kneighbors(new_rows)
        for dataset in remote, bp.open(url, storage_options=s3.options), bp.open(f"{http.endpoint}/data/"):
            np.testing.assert_equal((dataset.predict_proba(new_rows), dataset.kneighbors(new_rows)), expected)
        s3.exchanges.clear()
        remote.predict(new_rows)
        assert not s3.exchanges

        for path, storage_options in (url, s3.options), (tmp_path / "data", None):
            assert bp.append(path, new_rows, storage_options=storage_options).tolist() == list(range(1500, 1700))
        remote.refresh()
        np.testing.assert_equal(remote.kneighbors(new_rows), bp.open(tmp_path / "data").kneighbors(new_rows))

        with pytest.raises(FileExistsError):
            bp.compress(f"{bucket}/tables", url, **options)
        assert len(bp.compress(f"{bucket}/tables/[01].parquet", url, overwrite=True, **options)) == 1000
        assert len(s3.list_keys(url)) == 3
    bp.verify(url, storage_options=s3.options)


def test_concurrent_appends_keep_every_row(s3, bucket, tmp_path):
    url = create_directory(s3, bucket)

    def append_rows(start):
        ids = bp.append(url, make_rows(start, start + 10), storage_options=s3.options)
        return dict(zip(ids.tolist(), range(start, start + 10), strict=True))

    with ThreadPoolExecutor(3) as pool:
        appended = [pair for pairs in pool.map(append_rows, [10, 20, 30]) for pair in pairs.items()]
    keys = read_keys(s3, url)
    assert list(keys.items())[10:] == sorted(appended) and sorted(keys.values()) == list(range(40))
    s3.filesystem.get(url, str(tmp_path / "copy"), recursive=True)
    bp.delete(tmp_path / "copy", 15)
    assert len(bp.open(tmp_path / "copy")) == 39


def test_append_that_loses_the_race_takes_the_next_ids(s3, bucket):
    def append_first(request, forward):
        bp.append(url, make_rows(10, 15), storage_options=s3.options)
        return forward()

    url = create_directory(s3, bucket)
    intercept_commit(s3, append_first)
    assert bp.append(url, make_rows(15, 18), storage_options=s3.options).tolist() == [15, 16, 17]
    assert read_keys(s3, url) == {key: key for key in range(18)}


def test_append_that_loses_the_race_rechecks_its_ids(s3, bucket):
    def append_first(request, forward):
        bp.append(url, make_rows(10, 15), storage_options=s3.options)
        return forward()

    url = create_directory(s3, bucket, id="key")
    intercept_commit(s3, append_first)
    with pytest.raises(bp.InputError, match="14"):
        bp.append(url, make_rows(14, 18), storage_options=s3.options)
    assert list(read_keys(s3, url)) == list(range(15))
    assert len(s3.list_keys(url)) == 3


def test_commit_whose_response_is_lost_is_not_repeated(s3, bucket):
    def append_before_retry(request, forward):
        forward()
        bp.append(url, make_rows(15, 18), storage_options=s3.options)
        return drop_connection(request)

    url = create_directory(s3, bucket)
    intercept_commit(s3, append_before_retry)
    assert bp.append(url, make_rows(10, 15), storage_options=s3.options).tolist() == list(range(10, 15))
    assert read_keys(s3, url) == {key: key for key in range(18)}


def test_failed_commit_leaves_the_directory_unchanged(s3, bucket):
    url = create_directory(s3, bucket)
    intercept_commit(s3, lambda request, forward: make_error_response(403, "AccessDenied"))
    with pytest.raises(PermissionError):
        bp.append(url, make_rows(10, 15), storage_options=s3.options)
    assert len(read_keys(s3, url)) == 10
    assert bp.append(url, make_rows(10, 12), storage_options=s3.options).tolist() == [10, 11]


def test_store_that_ignores_conditions_is_refused(s3, bucket):
    def ignore_conditions(request, forward):
        request.environ.pop("HTTP_IF_MATCH", None)
        return forward()

    url = create_directory(s3, bucket)
    s3.intercept = ignore_conditions
    with pytest.raises(bp.InputError, match="no conditional writes"):
        bp.append(url, make_rows(10, 15), storage_options=s3.options)
    assert s3.list_keys(url) == ["data/first.bitpaths"]


def test_other_updates_are_refused_with_an_alternative(s3, bucket):
    url, rows, options = create_directory(s3, bucket, id="key"), make_rows(10, 15), {"storage_options": s3.options}
    bp.append(url, rows, **options)
    for path in url, f"{url}/first.bitpaths":
        for update in (
            lambda path: bp.delete(path, 0, **options),
            lambda path: bp.compact(path, **options),
            lambda path: bp.update_rows(path, rows[["key"]], **options),
            lambda path: bp.append(path, rows, replace=True, **options),
        ):
            with pytest.raises(bp.InputError, match="convert it to a local file"):
                update(path)
    with pytest.raises(bp.InputError, match="append to its directory"):
        bp.append(f"{url}/first.bitpaths", rows, **options)
    with pytest.raises(bp.InputError, match="use append on the directory"):
        bp.compress(rows, f"{url}/second.bitpaths", drop="y", trees=2, **options)
    with pytest.raises(FileNotFoundError):
        bp.append(f"{bucket}/missing", rows, **options)
    assert list(read_keys(s3, url)) == list(range(15))


def test_append_command_takes_urls(s3, bucket, capsys):
    url = create_directory(s3, bucket)
    s3.filesystem.pipe_file(f"{bucket}/rows.csv", make_rows(10, 15).to_csv(index=False).encode())
    assert main(["append", url, f"{bucket}/rows.csv", "--storage-options", json.dumps(s3.options)]) == 0
    assert "ids 10 to 14" in capsys.readouterr().err
