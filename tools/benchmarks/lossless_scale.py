"""Time and peak memory of writing and exporting a large lossless archive (Linux only).

The rows are sampled from adult, with noise.
"""

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import iter_noisy_chunks, print_header, print_row
from benchmarks.memory import measure_command

IS_SLOW = True

ROW_COUNTS = (2_000_000, 20_000_000)


def run_benchmark(context):
    def format_figures(*arguments):
        seconds, megabytes = measure_command(context, *arguments, "--overwrite")
        return seconds, f"{megabytes:,.0f}"

    source_path, path, output_path = (context.temporary_directory / name for name in ("a.parquet", "b", "c.parquet"))
    for _, table in context.iter_tables("adult"):
        print_header("Rows", "`compress`, s", "Peak RSS, MB", "`export`, s", "Peak RSS, MB")
        for row_count in ROW_COUNTS:
            chunks = (
                pa.Table.from_pandas(chunk, preserve_index=False) for chunk in iter_noisy_chunks(table, row_count)
            )
            first_chunk = next(chunks)
            with pq.ParquetWriter(source_path, first_chunk.schema) as writer:
                writer.write(first_chunk)
                for chunk in chunks:
                    writer.write(chunk)
            options = ("--target=target", "--layout=archive", "--lossless")
            write_figures = format_figures("compress", source_path, "-o", path, *options)
            print_row(f"{row_count:,}", *write_figures, *format_figures("export", path, "-o", output_path))
            if pq.read_metadata(output_path).num_rows != row_count:
                raise AssertionError(f"export did not write {row_count} rows")
