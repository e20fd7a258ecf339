"""Lossless archives compared with other formats: size, and speed relative to lzma.

The libraries come from `pip install pcodec vortex-data openzl`.
"""

import lzma

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from scipy.stats import gmean

import bpformat as bp
from benchmarks import find_table, format_ratio, print_header, print_row, time_call

IS_SLOW = True

TABLES = ("adult", "diamonds", "california_housing", "electricity", "connect_4", "higgs", "ijcnn1", "covertype")
PEERS = ("Parquet", "pcodec 12", "Vortex", "OpenZL", "xz")


def run_benchmark(context):
    import vortex

    print_header("Table", "Archive, KB", *PEERS, "lzma, s", "Write speed", "Read speed")
    ratios = []
    for name in context.requested_tables or TABLES:
        if (source_path := find_table(context.data_directory, name)) is None:
            continue
        table, path = pq.read_table(source_path), context.temporary_directory / name
        frame = table.to_pandas()
        write_archive(table[:2000], path, context.threads)  # Loads the kernels.
        read_archive(path, context.threads)
        write_seconds, _ = time_call(write_archive, table, path, context.threads)
        read_seconds, restored = time_call(read_archive, path, context.threads)
        if not restored.equals(table):
            raise AssertionError(f"{name} was not restored exactly")
        lzma_seconds, xz_data = time_call(lzma.compress, frame.to_csv(index=False).encode())
        pq.write_table(table, parquet_path := path.with_suffix(".parquet"), compression="zstd")
        vortex.io.VortexWriteOptions.compact().write(table, str(vortex_path := path.with_suffix(".vortex")))
        sizes = [
            parquet_path.stat().st_size,
            measure_columns(frame, compress_pcodec),
            vortex_path.stat().st_size,
            measure_columns(frame, compress_openzl),
            len(xz_data),
        ]
        archive_size = path.stat().st_size
        ratios.append(np.array([*sizes, min(sizes)]) / archive_size)
        speeds = (format_ratio(lzma_seconds / seconds) for seconds in (write_seconds, read_seconds))
        print_row(name, *(f"{size / 1000:,.0f}" for size in [archive_size, *sizes]), lzma_seconds, *speeds)
    print_header("", *PEERS, "Smallest of each table")
    print_row("Size over the archive's, geometric mean", *(f"{ratio:.2f}x" for ratio in gmean(ratios)))


def write_archive(table, path, threads):
    bp.compress(table, path, target="target", lossless=True, layout="archive", overwrite=True, threads=threads).close()


def read_archive(path, threads):
    with bp.open(path, threads=threads) as dataset:
        return dataset.to_arrow()


def measure_columns(frame, compress_array):
    """Return the total size of the separately compressed columns. Text becomes codes, and its dictionary is free."""
    arrays = (
        column.to_numpy() if column.dtype.kind in "iuf" else pd.factorize(column, sort=True)[0]
        for _, column in frame.items()
    )
    return sum(len(compress_array(np.ascontiguousarray(array))) for array in arrays)


def compress_pcodec(array):
    import pcodec

    numbers = array.astype(np.int16) if array.itemsize == 1 else array
    return pcodec.standalone.simple_compress(numbers, pcodec.ChunkConfig(compression_level=12))


def compress_openzl(array):
    """Use the generic graph, without training."""
    import openzl.ext as openzl

    compressor, compression_context = openzl.Compressor(), openzl.CCtx()
    compressor.select_starting_graph(openzl.graphs.Compress()(compressor))
    compression_context.ref_compressor(compressor)
    compression_context.set_parameter(openzl.CParam.FormatVersion, openzl.MAX_FORMAT_VERSION)
    words = array.view(f"u{array.itemsize}").copy()  # `Input` does not keep its array alive.
    data = compression_context.compress([openzl.Input(openzl.Type.Numeric, words)])
    [output] = openzl.DCtx().decompress(data)
    if not np.array_equal(output.content.as_nparray(), words):
        raise AssertionError("OpenZL did not restore the array")
    return data
