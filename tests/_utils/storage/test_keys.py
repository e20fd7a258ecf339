"""A URL addresses exactly the key that it names, or is rejected."""

import io

import pytest

import bpformat as bp


def compress_rows(table, url, options=None):
    return bp.compress(table[:50], url, target="label", trees=2, overwrite=True, storage_options=options)


@pytest.mark.parametrize("is_keyed_by_protocol", [False, True])
def test_special_characters_are_part_of_s3_key(s3, bucket, table, is_keyed_by_protocol):
    key, options = "a::b %20#?x=1.bitpaths", {"s3": s3.options} if is_keyed_by_protocol else s3.options
    with compress_rows(table, f"{bucket}/{key}", options) as ds:
        assert len(ds) == 50
    assert s3.list_keys(bucket) == [key]


def test_chain_separator_is_rejected_in_path_of_other_store(table):
    with pytest.raises(bp.InputError, match="must not contain '::'"):
        compress_rows(table, "memory://keys/a::b.bitpaths")


def test_version_id_is_never_ignored(s3, bucket, table):
    versioning = {"Status": "Enabled"}
    s3.filesystem.call_s3("put_bucket_versioning", Bucket=bucket[5:], VersioningConfiguration=versioning)
    compress_rows(table, f"{bucket}/a", s3.options).close()
    version_id = s3.filesystem.call_s3("head_object", Bucket=bucket[5:], Key="a")["VersionId"]
    compress_rows(table[:20], f"{bucket}/a", s3.options).close()
    url, version_options = f"{bucket}/a?versionId={version_id}", s3.options | {"version_aware": True}
    with bp.open(url, storage_options=version_options) as ds:
        assert len(ds) == 50
    with pytest.raises(bp.InputError, match="version_aware=True"):
        bp.open(url, storage_options=s3.options)
    for options in s3.options, version_options:
        with pytest.raises(bp.InputError, match="versionId"):
            compress_rows(table, url, options)
    with bp.open(f"{bucket}/a", storage_options=s3.options) as ds:
        assert len(ds) == 20


def test_file_object_is_rejected_as_destination(table):
    with pytest.raises(bp.InputError, match="path or a URL, got a BytesIO"):
        compress_rows(table, io.BytesIO())
