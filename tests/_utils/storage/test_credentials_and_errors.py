"""Errors have the types of local ones, and credentials stay out of messages and files."""

import pickle
import sys
import traceback

import pytest

import bpformat as bp
from bpformat._utils.storage import paths, to_location
from bpformat.cli import main
from tests._utils.storage.servers import SECRET, make_error_response


def format_exception_chain(error):
    assert error.__context__ is None
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize("open_url", [bp.open, bp.read_table])
def test_missing_and_denied_objects_raise_os_errors(s3, bucket, http, open_url):
    for url in f"{bucket}/missing", f"{bucket}-missing/data", f"{http.endpoint}/missing":
        with pytest.raises(FileNotFoundError) as caught:
            open_url(url, storage_options=s3.options)
        assert caught.value.filename == url
    s3.intercept = http.intercept = lambda request, forward: make_error_response(403, "AccessDenied")
    for url in f"{bucket}/data", f"{http.endpoint}/data":
        with pytest.raises(PermissionError) as caught:
            open_url(url, storage_options=s3.options)
        assert caught.value.filename == url


def test_empty_object_is_reported_like_an_empty_file(s3, bucket):
    s3.filesystem.pipe_file(f"{bucket}/data", b"")
    with pytest.raises(bp.CorruptFileError, match="it is empty"):
        bp.open(f"{bucket}/data", storage_options=s3.options)


@pytest.mark.parametrize("module", ["fsspec", "s3fs"])
def test_missing_extra_names_its_install_command(s3, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(bp.MissingExtraError, match=r"pip install .*\[remote\]"):
        bp.open("s3://bucket/data", storage_options=s3.options)


def test_invalid_urls_and_options_are_explained(s3, bucket):
    for url, options, message in [
        ("unknown://data", None, "protocol 'unknown' is unknown"),
        ("file://relative/data", None, "absolute path"),
        (f"{bucket}/data", "anon", "storage_options must be a dict"),
        (f"{bucket}/data", s3.options | {"secert": SECRET}, "storage_options is invalid.*secert"),
        (f"s3://key:{SECRET}@bucket/data", s3.options, "must not contain credentials"),
    ]:
        with pytest.raises(bp.InputError, match=message) as caught:
            bp.open(url, storage_options=options)
        assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://token@host:8443/a@b.csv?signature=x/y#z", "https://host:8443/a@b.csv"),
        ("https://host:8443/a@b.csv", "https://host:8443/a@b.csv"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("sftp://user:pass/word@host/a", "sftp://host/a"),
        ("abfs://container@account/a?.csv", "abfs://container@account/a?.csv"),
        ("s3://bucket/12:30/a@b.csv", "s3://bucket/12:30/a@b.csv"),
        ("zip://a.csv::https://user:password@host/a.zip", "zip://a.csv"),
    ],
)
def test_displayed_url_has_no_credentials(url, expected):
    assert str(to_location(url)) == expected


def test_server_message_that_quotes_a_secret_is_redacted(s3, bucket):
    s3.intercept = lambda request, forward: make_error_response(400, f"Bad {SECRET}")
    with pytest.raises(OSError, match=r"Bad \*\*\*") as caught:
        bp.open(f"{bucket}/data", storage_options=s3.options)
    assert SECRET not in format_exception_chain(caught.value)


def test_credentials_in_a_url_are_sent_but_never_shown(http, tmp_path, mapped_path, capsys):
    (tmp_path / "data").write_bytes(mapped_path.read_bytes())
    url = http.endpoint.replace("//", "//user:hidden1@") + "/data?signature=hidden2"
    http.intercept = lambda request, forward: (
        forward()
        if (request.authorization.password, request.args["signature"]) == ("hidden1", "hidden2")
        else make_error_response(403, "AccessDenied")
    )
    dataset = bp.open(url)
    assert main(["verify", url]) == main(["info", url]) == 0
    assert main(["info", url.replace("hidden2", "hidden3")]) == main(["info", url, "--storage-options", "hidden"]) == 1
    assert "hidden" not in str([dataset, dataset.info(), pickle.dumps(dataset), capsys.readouterr()])


def test_pickle_and_cache_contain_no_credentials(s3, bucket, mapped_path, cache_directory, monkeypatch):
    dataset = bp.convert(mapped_path, f"{bucket}/data", layout="mapped", storage_options=s3.options)
    pickled = pickle.dumps(dataset)
    assert pickle.loads(pickled).labels.tolist() == dataset.labels.tolist()
    for data in [pickled, *(path.name.encode() + path.read_bytes() for path in cache_directory.iterdir())]:
        assert SECRET.encode() not in data and b"dummy-key" not in data
    monkeypatch.setattr(paths, "_pickled_paths", {})  # As in another process.
    assert len(pickle.loads(pickled)) == len(dataset)
    assert "environment-key" in s3.exchanges[-1].authorization
    s3.exchanges.clear()
