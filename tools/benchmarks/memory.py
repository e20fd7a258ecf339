"""Peak memory of commands on synthetic inputs that are large in bytes (Linux only).

Each command runs in a new process. Its peak is `VmHWM`, the kernel's maximum of the resident set size, which includes
the interpreter, the libraries and the resident pages of mapped files.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import bpformat as bp
from benchmarks import print_header, print_row, run_script

IS_SLOW = True

LIMIT_MEGABYTES = 1500
ROW_COUNT = 100_000
TEXT_BYTES = 10_000
CLASS_COUNT = 50_000
ROW_GROUP_ROWS = 5000

COMMAND_SCRIPT = """
import re, sys
from bpformat.cli import main
if status := main(sys.argv[1:]):
    sys.exit(status)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure_command(context, *arguments):
    """Run a `bpformat` command, and return its elapsed seconds and its peak memory in MB."""
    seconds, output = run_script(COMMAND_SCRIPT, *arguments, "--threads", context.threads)
    return seconds, int(output.split()[-1]) * 1024 / 1e6


def run_benchmark(context):
    def report_peak(description, *arguments):
        _, megabytes = measure_command(context, *arguments)
        print_row(description, f"{megabytes:,.0f}", "yes" if megabytes < LIMIT_MEGABYTES else "no")

    directory, rng = context.temporary_directory, np.random.default_rng(0)
    table_path, dataset_path = directory / "table.parquet", directory / "dataset.bitpaths"
    print_header("Command", "Peak RSS, MB", f"Under {LIMIT_MEGABYTES:,} MB")

    write_text_table(table_path, rng)
    compress_arguments = ("compress", table_path, "-o", dataset_path, "--target=y", "--keep=text", "--overwrite")
    report_peak("`compress --layout archive`, 1 GB of kept text", *compress_arguments, "--layout=archive")
    report_peak("`compress`, 1 GB of kept text", *compress_arguments)
    bp.delete(dataset_path, 0)  # Every later segment boundary moves, so nothing can be copied.
    report_peak("`compact`, 1 GB of kept text", "compact", dataset_path)

    features = generate_features(ROW_COUNT, rng)
    labels = np.strings.add("class ", (np.arange(ROW_COUNT) % CLASS_COUNT).astype(str))
    # The forest is trained without the labels, because only the vote is measured.
    with bp.compress(features, dataset_path, overwrite=True) as unlabeled:
        forest = unlabeled.forest
    bp.compress(
        features | {"y": labels}, dataset_path, target="y", task="classification", forest=forest, overwrite=True
    ).close()
    pq.write_table(pa.table(generate_features(ROW_COUNT, rng)), table_path)
    description = f"`predict`, {ROW_COUNT:,} rows, {CLASS_COUNT:,} classes"
    report_peak(description, "predict", dataset_path, table_path, "-o", directory / "predictions.csv")


def generate_features(row_count, rng):
    return {f"x{index}": rng.normal(size=row_count) for index in range(4)}


def write_text_table(path, rng):
    def generate_row_group():
        features = generate_features(ROW_GROUP_ROWS, rng)
        letters = rng.integers(ord("a"), ord("z") + 1, (ROW_GROUP_ROWS, TEXT_BYTES), np.uint8)
        text = pa.array(letters.view(f"S{TEXT_BYTES}")[:, 0]).cast(pa.string())
        return pa.table(features | {"y": features["x0"] + features["x1"] > 0, "text": text})

    first_row_group = generate_row_group()
    with pq.ParquetWriter(path, first_row_group.schema) as writer:
        writer.write_table(first_row_group)
        for _ in range(ROW_COUNT // ROW_GROUP_ROWS - 1):
            writer.write_table(generate_row_group())
