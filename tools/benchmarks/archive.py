"""Archive files compared with the paper's raw codes, those codes as xz, and the table as zstd Parquet."""

import lzma

import bpformat as bp
from benchmarks import format_ratio, measure_min_seconds, print_header, print_row
from bpformat.core.row_source import InMemoryRowSource
from bpformat.layouts.registry import open_dataset_file, write_dataset_file

TABLES = ("breast_cancer", "tic_tac_toe", "scene", "fashion_mnist_2_4", "adult", "ijcnn1", "covertype")


def run_benchmark(context):
    print_header("Table", "Paper's codes", "Codes as xz", "Parquet", "Mapped", "Archive", "Write / lzma", "Read / lzma")
    directory = context.temporary_directory
    for name, table in context.iter_tables(*TABLES):
        print_row(name, *measure_archive(table, directory / name, directory / f"{name}.archive"))


def measure_archive(table, mapped_path, archive_path):
    """Return the sizes in KB, then the single-threaded speedups over lzma.

    The bpformat files include the forest and the labels; lzma compresses only the codes.
    """
    codes = bp.compress(table, mapped_path, target="target").codes().tobytes()
    mapped_source = open_dataset_file(mapped_path).open_row_source()
    source = InMemoryRowSource(mapped_source.metadata, mapped_source.iter_batches())
    xz_sizes = []
    write_seconds, read_seconds, lzma_seconds = measure_min_seconds(
        lambda: write_dataset_file(
            archive_path, "archive", source.metadata, source.iter_batches(), overwrite=True, threads=1
        ),
        lambda: list(open_dataset_file(archive_path, threads=1).open_row_source().iter_batches()),
        lambda: xz_sizes.append(len(lzma.compress(codes))),
        repeats=1 if len(table) > 100_000 else 3,
    )
    parquet_size = len(table.to_parquet(compression="zstd"))
    sizes = len(codes), xz_sizes[0], parquet_size, mapped_path.stat().st_size, archive_path.stat().st_size
    speedups = lzma_seconds / write_seconds, lzma_seconds / read_seconds
    return *(f"{size / 1000:,.1f} KB" for size in sizes), *map(format_ratio, speedups)
