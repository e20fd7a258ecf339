"""Datasets by URL give the answers of local files, and download only what they need."""

import gc
import io
import os
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from werkzeug.wrappers import Response

import bpformat as bp
from bpformat.api.read import read_info
from tests._utils.storage.servers import make_error_response, truncate_body


@pytest.fixture(scope="module")
def large_paths(tmp_path_factory):
    """Files with many more bytes than one request for metadata fetches."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("large")
    table = pd.DataFrame(rng.normal(size=(100_000, 8)), columns=list("abcdefgh"))
    table["label"] = table["a"] > 0
    paths = {"mapped": directory / "large.bitpaths", "hdf5": directory / "large.h5"}
    bp.compress(table, paths["mapped"], target="label", keep=list("cdefgh"), trees=4, depth=4).close()
    bp.convert(paths["mapped"], paths["hdf5"]).close()
    return paths


def upload_file(s3, bucket, path, name="data"):
    s3.filesystem.put_file(str(path), url := f"{bucket}/{name}")
    s3.exchanges.clear()
    return url


def assert_same_answers(actual, expected, rows):
    assert actual.info() | {"path": ""} == expected.info() | {"path": ""}
    np.testing.assert_array_equal(actual.predict_proba(rows), expected.predict_proba(rows))
    np.testing.assert_equal(actual.kneighbors(rows), expected.kneighbors(rows))
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas())


@pytest.mark.parametrize("layout", ["mapped", "archive", "hdf5", "ercp"])
def test_every_source_gives_the_local_answers(s3, bucket, http, tmp_path, mapped_path, new_rows, layout):
    path, url = tmp_path / "a b", f"{bucket}/a b"
    with bp.convert(mapped_path, path, layout=layout) as local:
        with bp.convert(mapped_path, url, layout=layout, storage_options=s3.options) as remote:
            assert remote.info()["path"] == url
            assert_same_answers(remote, local, new_rows)
        assert s3.filesystem.cat_file(url) == path.read_bytes()
        bp.verify(url, storage_options=s3.options)
        with path.open("rb") as file:
            for source in f"{http.endpoint}/a%20b", path.as_uri(), file, io.BytesIO(path.read_bytes()):
                with bp.open(source) as dataset:
                    assert_same_answers(dataset, local, new_rows)


def test_any_fsspec_file_system_works(tmp_path, mapped_path, new_rows):
    import zipfile

    url = f"memory://{tmp_path.name}/data.bitpaths"
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.write(mapped_path, "inner.bitpaths")
    with bp.open(mapped_path) as local:
        assert_same_answers(bp.convert(mapped_path, url, layout="mapped"), local, new_rows)
        assert_same_answers(bp.open(f"zip://inner.bitpaths::{tmp_path / 'data.zip'}"), local, new_rows)
    with pytest.raises(FileExistsError):
        bp.convert(mapped_path, url)
    assert bp.convert(mapped_path, url, overwrite=True).info()["layout"] == "archive"


def test_server_without_ranges_sends_the_file_once(http, tmp_path, mapped_path, new_rows):
    http.intercept = lambda request, forward: Response(mapped_path.read_bytes())
    assert_same_answers(bp.open(f"{http.endpoint}/data"), bp.open(mapped_path), new_rows)
    assert len(http.exchanges) == 1


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_info_takes_few_small_requests(s3, bucket, large_paths, layout):
    url = upload_file(s3, bucket, large_paths[layout])
    assert read_info(url, storage_options=s3.options) == read_info(large_paths[layout]) | {"path": url}
    assert len(s3.exchanges) <= 4
    assert s3.count_downloaded_bytes() < 1e6 < large_paths[layout].stat().st_size / 4


def test_one_column_downloads_only_its_sections(s3, bucket, large_paths):
    dataset = bp.open(upload_file(s3, bucket, large_paths["mapped"]), storage_options=s3.options)
    assert dataset.to_arrow("c").equals(bp.open(large_paths["mapped"]).to_arrow("c"))
    assert s3.count_downloaded_bytes() < 1.2 * 8 * len(dataset)


def test_consecutive_rows_download_only_their_chunks(s3, bucket, monkeypatch):
    monkeypatch.setattr("bpformat.layouts.archive.packing.compute_chunk_rows", lambda *arguments: 2048)
    table, url = pd.DataFrame({"x": np.random.default_rng(0).normal(size=100_000)}), f"{bucket}/data"
    bp.compress(table, url, lossless=True, layout="archive", trees=2, depth=2, storage_options=s3.options)
    for selection in {"ids": range(50_000, 50_100)}, {"where": table.index.isin(range(50_000, 50_100))}:
        s3.exchanges.clear()
        rows = bp.open(url, storage_options=s3.options).to_pandas(**selection)
        assert rows["x"].tolist() == table["x"][50_000:50_100].tolist()
        assert s3.count_downloaded_bytes() < 0.05 * s3.filesystem.size(url)


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_second_search_downloads_nothing_again(s3, bucket, large_paths, cache_directory, layout):
    rows = {"a": [0.5], "b": [1.0]}
    expected = bp.open(upload_file(s3, bucket, large_paths[layout]), storage_options=s3.options).kneighbors(rows)
    copy = bp.open(upload_file(s3, bucket, large_paths[layout], "copy"), storage_options=s3.options)
    np.testing.assert_equal(copy.kneighbors(rows), expected)
    assert [exchange.byte_range for exchange in s3.exchanges] == ["bytes=0-8191"]
    if sys.platform != "win32":
        assert {stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()} == {0o600}
        assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("max_bytes", [0, 2_000_000])
def test_concurrent_readers_stay_within_the_cache_limit(
    s3, bucket, large_paths, cache_directory, monkeypatch, max_bytes
):
    monkeypatch.setenv("BPFORMAT_CACHE_BYTES", str(max_bytes))
    url, expected = upload_file(s3, bucket, large_paths["mapped"]), bp.open(large_paths["mapped"]).to_arrow()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: bp.open(url, storage_options=s3.options).to_arrow().equals(expected), range(3)))
    assert bp.open(url, storage_options=s3.options).to_arrow().equals(expected)
    assert sum(path.stat().st_size for path in cache_directory.glob("*")) <= max_bytes


def test_corrupt_cache_entries_are_downloaded_again(s3, bucket, mapped_path, new_rows, cache_directory):
    url = upload_file(s3, bucket, mapped_path)
    bp.verify(url, storage_options=s3.options)
    for index, path in enumerate(list(cache_directory.iterdir())):
        size = path.stat().st_size
        path.unlink()
        path.write_bytes(b"\1" * (size if index % 2 else 0))
    assert_same_answers(bp.open(url, storage_options=s3.options), bp.open(mapped_path), new_rows)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_cache_directory_that_others_can_access_is_not_used(s3, bucket, mapped_path, cache_directory):
    cache_directory.mkdir(parents=True)
    cache_directory.chmod(0o777)
    bp.verify(upload_file(s3, bucket, mapped_path), storage_options=s3.options)
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_corrupt_object_is_detected_despite_a_cached_intact_copy(s3, bucket, large_paths, layout):
    url, data = upload_file(s3, bucket, large_paths[layout]), bytearray(large_paths[layout].read_bytes())
    bp.open(url, storage_options=s3.options).to_arrow()
    data[len(data) // 2] ^= 1
    s3.filesystem.pipe_file(url, bytes(data))
    with pytest.raises(bp.CorruptFileError, match=url):
        bp.open(url, storage_options=s3.options).to_arrow()
    with pytest.raises(bp.CorruptFileError, match=url):
        bp.verify(url, storage_options=s3.options)


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_replaced_object_raises_until_refresh(s3, bucket, large_paths, mapped_path, table, layout):
    dataset = bp.open(upload_file(s3, bucket, large_paths[layout]), storage_options=s3.options)
    upload_file(s3, bucket, mapped_path)
    with pytest.raises(bp.CorruptFileError, match="was replaced or removed while it was open"):
        dataset.to_arrow()
    dataset.refresh()
    assert dataset.labels.tolist() == table["label"].tolist()


def test_replaced_http_file_raises(http, tmp_path, large_paths):
    (tmp_path / "data").write_bytes(large_paths["mapped"].read_bytes())
    dataset = bp.open(f"{http.endpoint}/data")
    os.utime(tmp_path / "data", (1, 1))
    with pytest.raises(bp.CorruptFileError, match="was replaced"):
        dataset.to_arrow()


@pytest.mark.parametrize("protocol", ["s3", "http"])
@pytest.mark.parametrize("fault", ["truncated", "server error"])
def test_transient_faults_are_retried(s3, bucket, http, tmp_path, mapped_path, new_rows, protocol, fault):
    (tmp_path / "data").write_bytes(mapped_path.read_bytes())
    url = upload_file(s3, bucket, mapped_path) if protocol == "s3" else f"{http.endpoint}/data"
    server = s3 if protocol == "s3" else http

    def fail_third_request(request, forward):
        if len(server.exchanges) != 2:
            return forward()
        return truncate_body(forward()) if fault == "truncated" else make_error_response(500, "InternalError")

    server.intercept = fail_third_request
    assert_same_answers(bp.open(url, storage_options=s3.options), bp.open(mapped_path), new_rows)
    assert server.exchanges[2].byte_range in [exchange.byte_range for exchange in server.exchanges[3:]]


@pytest.mark.parametrize("layout", ["mapped", "hdf5"])
def test_outage_is_an_os_error_after_which_the_dataset_works(http, tmp_path, large_paths, layout):
    (tmp_path / "data").write_bytes(large_paths[layout].read_bytes())
    dataset = bp.open(f"{http.endpoint}/data")
    http.intercept = lambda request, forward: truncate_body(forward())
    with pytest.raises(ConnectionError, match="interrupted"):
        dataset.to_arrow()
    http.intercept = None
    assert dataset.to_arrow().equals(bp.open(large_paths[layout]).to_arrow())


def test_garbage_collection_is_paused_only_while_hdf5_downloads(http, tmp_path, large_paths):
    """A collection in another thread would wait for h5py's lock, whose holder waits for the download."""
    (tmp_path / "data").write_bytes(large_paths["hdf5"].read_bytes())
    dataset, states = bp.open(f"{http.endpoint}/data"), []
    http.intercept = lambda request, forward: states.append(gc.isenabled()) or forward()
    dataset.to_arrow()
    assert set(states) == {False} and gc.isenabled()


def test_invalid_file_objects_are_explained(large_paths):
    with large_paths["mapped"].open() as text_file, pytest.raises(bp.InputError, match="binary mode"):
        bp.open(text_file)
    with large_paths["mapped"].open("rb") as file:
        dataset = bp.open(file)
    with pytest.raises(OSError, match="must stay open"):
        dataset.to_arrow()
    with pytest.raises(bp.InputError, match="file object"):
        pickle.dumps(dataset)
    with pytest.raises(bp.CorruptFileError, match="it is empty"):
        bp.open(io.BytesIO())


def test_local_files_do_not_import_fsspec(mapped_path):
    script = "import sys, bpformat as bp; bp.verify(sys.argv[1]); print('fsspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, mapped_path.as_uri()], text=True) == "False\n"
