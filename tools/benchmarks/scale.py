"""Time and memory of compressing and querying large inputs, sampled from covertype with noise (Linux only)."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import iter_noisy_chunks, measure_min_seconds, print_header, print_row, run_script

IS_SLOW = True

# The file format, and the row count in millions.
INPUTS = [("Parquet", 0.1), ("Parquet", 2.5), ("Parquet", 10), ("Parquet", 20), ("CSV", 5)]
QUERY_COUNT = 2000

SCRIPT_PRELUDE = """
import json, re, sys, time, numpy, bpformat
def read_status_megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
"""
COMPRESS_SCRIPT = f"""{SCRIPT_PRELUDE}
import sklearn.tree
start = time.perf_counter()
bpformat.compress(sys.argv[1], sys.argv[2], target="target", overwrite=True, threads=int(sys.argv[3]))
print(json.dumps([time.perf_counter() - start, read_status_megabytes("VmHWM")]))
"""
QUERY_SCRIPT = f"""{SCRIPT_PRELUDE}
dataset, queries = bpformat.open(sys.argv[1], threads=int(sys.argv[3])), numpy.load(sys.argv[2])
dataset.predict(queries[:1])
start = time.perf_counter()
dataset.predict(queries)
print(json.dumps([(time.perf_counter() - start) / len(queries), read_status_megabytes("RssAnon")]))
"""


def run_benchmark(context):
    directory = context.temporary_directory
    source_path, dataset_path, query_path = directory / "source", directory / "dataset", directory / "queries.npy"
    for _, table in context.iter_tables("covertype"):
        queries = next(iter_noisy_chunks(table, QUERY_COUNT, seed=1))
        np.save(query_path, queries.drop(columns="target").to_numpy(np.float32))
        print_header("Source", "Rows", "Compress, s", "Peak, MB", "Parse only, s", "Predict, µs per row", "Private, MB")
        for file_format, million_rows in INPUTS:
            write_chunks(file_format, source_path, iter_noisy_chunks(table, int(million_rows * 1e6)))
            _, output = run_script(COMPRESS_SCRIPT, source_path, dataset_path, context.threads)
            compress_seconds, peak_megabytes = json.loads(output)
            _, output = run_script(QUERY_SCRIPT, dataset_path, query_path, context.threads)
            seconds_per_query, private_megabytes = json.loads(output)
            print_row(
                file_format,
                f"{million_rows}M",
                compress_seconds,
                f"{peak_megabytes:,.0f}",
                measure_csv_parsing(source_path) if file_format == "CSV" else "",
                1e6 * seconds_per_query,
                f"{private_megabytes:,.0f}",
            )


def measure_csv_parsing(path):
    return measure_min_seconds(lambda: sum(map(len, pa.csv.open_csv(path))), repeats=1)


def write_chunks(file_format, path, chunks):
    writer_class = pa.csv.CSVWriter if file_format == "CSV" else pa.parquet.ParquetWriter
    first_chunk = pa.Table.from_pandas(next(chunks), preserve_index=False)
    with writer_class(path, first_chunk.schema) as writer:
        writer.write_table(first_chunk)
        for chunk in chunks:
            writer.write_table(pa.Table.from_pandas(chunk, preserve_index=False))
