"""Write a compressed table as Parquet: for a lossless file, its source table.

For any other file, write the ids, labels, kept columns and codes, with no forest. The last column, code,
holds each row's packed bytes. Underscores are appended to a duplicate column name.
"""

import sys
from argparse import Namespace

import numpy as np
import pyarrow as pa
from conversion import create_conversion_parser, open_export

from bpformat import cli
from bpformat.core.batch import Batch
from bpformat.core.row_source import RowSource
from bpformat.query.engine import QueryEngine
from bpformat.query.export import Export
from bpformat.query.local_backend import LocalBackend
from bpformat.tables.io.writers import write_batches


def export_dataset(options: Namespace) -> None:
    with open_export(options) as row_source:
        metadata = row_source.metadata
        is_lossless = len(metadata.exact_features) == len(metadata.model.schema.names)
        reader = Export(QueryEngine(LocalBackend(row_source))).to_reader() if is_lossless else read_codes(row_source)
        write_batches(reader, options.output, overwrite=options.overwrite)


def read_codes(row_source: RowSource) -> pa.RecordBatchReader:
    """Return the stored columns, followed by the codes."""
    code_type = pa.binary(row_source.metadata.model.forest.code_bytes)
    columns = [(str(field.name), field.arrow_type) for field in row_source.metadata.fields]
    column_types: dict[str, pa.DataType] = {}
    for name, arrow_type in [*columns, ("code", code_type)]:
        while name in column_types:
            name += "_"
        column_types[name] = arrow_type

    def convert_batch(batch: Batch) -> pa.RecordBatch:
        codes = pa.Array.from_buffers(code_type, len(batch), [None, pa.py_buffer(np.ascontiguousarray(batch.codes))])
        return pa.record_batch([*batch.columns, codes], list(column_types))

    return pa.RecordBatchReader.from_batches(pa.schema(column_types), map(convert_batch, row_source.iter_batches()))


if __name__ == "__main__":
    sys.exit(cli.run_command(create_conversion_parser(__doc__, export_dataset)))
