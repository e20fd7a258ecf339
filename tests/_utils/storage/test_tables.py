"""Tables by URL equal their local copies."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bpformat as bp


def write_zstd(frame, path):
    with pa.output_stream(path, "zstd") as stream:
        stream.write(frame.to_csv(index=False).encode())


WRITERS = {
    **dict.fromkeys(["csv", "csv.gz", "csv.bz2", "csv.xz", "csv.zip"], lambda f, path: f.to_csv(path, index=False)),
    "csv.zst": write_zstd,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=400),
    "feather": lambda frame, path: frame.to_feather(path),
    "xlsx": lambda frame, path: frame[:50].to_excel(path, index=False),
    "npy": lambda frame, path: np.save(path, frame[["size", "count"]].to_numpy()),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_is_read(http, tmp_path, table, suffix):
    WRITERS[suffix](table, path := tmp_path / f"table.{suffix}")
    actual = bp.read_table(f"{http.endpoint}/{path.name}?signature=a/b.c").to_pandas()
    pd.testing.assert_frame_equal(actual, bp.read_table(path).to_pandas())


@pytest.mark.parametrize("pattern", ["events", "events/", "events/*/*.parquet", "**/*.parquet", "events/count=[12]"])
def test_directories_and_globs_are_expanded(s3, bucket, tmp_path, table, pattern):
    table[table["count"] < 3].to_parquet(tmp_path / "events", partition_cols=["count"], index=False)
    (tmp_path / "events" / "_SUCCESS").touch()
    s3.filesystem.put(str(tmp_path / "events"), f"{bucket}/events", recursive=True)
    s3.filesystem.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="events/", Body=b"")
    actual = bp.read_table(f"{bucket}/{pattern}", storage_options=s3.options).to_pandas()
    pd.testing.assert_frame_equal(actual, bp.read_table(f"{tmp_path}/{pattern}").to_pandas())
    assert "count" in actual


def test_sources_in_several_stores_give_the_local_bytes(s3, bucket, http, tmp_path, table):
    paths = [tmp_path / f"{index}.parquet" for index in range(3)]
    for index, path in enumerate(paths):
        table[index::3].to_parquet(path, index=False, row_group_size=130)
    s3.filesystem.put_file(str(paths[0]), f"{bucket}/0.parquet")
    sources = [f"{bucket}/0.parquet", f"{http.endpoint}/1.parquet", paths[2]]
    for index, (collect, options) in enumerate([(list, s3.options), (iter, {"s3": s3.options, "http": {}})]):
        bp.compress(collect(paths), tmp_path / "local", target="label", trees=5, overwrite=True).close()
        bp.compress(collect(sources), f"{bucket}/{index}", target="label", trees=5, storage_options=options)
        assert s3.filesystem.cat_file(f"{bucket}/{index}") == (tmp_path / "local").read_bytes()


def test_query_downloads_only_the_parquet_columns_that_it_uses(http, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 20))).rename(columns=str)
    frame.to_parquet(tmp_path / "wide.parquet", row_group_size=10_000)
    dataset = bp.compress(frame[["3", "4"]][:100], tmp_path / "data.bitpaths", trees=2)
    np.testing.assert_array_equal(dataset.encode(f"{http.endpoint}/wide.parquet"), dataset.encode(frame))
    assert http.count_downloaded_bytes() < 0.2 * (tmp_path / "wide.parquet").stat().st_size
    assert len(http.exchanges) <= 6


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_table_replaced_between_passes_raises(s3, bucket, tmp_path, table, suffix):
    def upload_rows(rows):
        WRITERS[suffix](rows, tmp_path / "table")
        s3.filesystem.put_file(str(tmp_path / "table"), f"{bucket}/table.{suffix}")

    upload_rows(pd.concat([table] * 6))
    opened = bp.read_table(f"{bucket}/table.{suffix}", storage_options=s3.options)
    upload_rows(pd.concat([table[::-1]] * 6))
    with pytest.raises(bp.CorruptFileError, match="was replaced"):
        opened.to_pandas()


def test_dataset_applies_its_options_to_query_rows(s3, bucket, mapped_path, new_rows):
    s3.filesystem.pipe_file(url := f"{bucket}/rows.parquet", new_rows.to_parquet())
    dataset = bp.open(mapped_path, storage_options=s3.options)
    for method in dataset.encode, dataset.predict, dataset.kneighbors, dataset.score_outliers:
        np.testing.assert_equal(method(url), method(new_rows))
