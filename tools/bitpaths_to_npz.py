"""Write a compressed table's codes, ids and labels as a NumPy .npz file, with no pickled objects and no forest.

With multiple targets, each is stored as labels_NAME. Timezone-aware timestamps are converted to UTC.
"""

import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pyarrow as pa
from conversion import create_conversion_parser, open_export

from bpformat import cli
from bpformat._utils.atomic_write import atomic_write
from bpformat.tables.arrays import get_values
from bpformat.tables.field import Field


def convert_column(field: Field, chunks: list[pa.Array]) -> np.ndarray:
    """Concatenate `chunks` into an array without the object dtype, which NumPy would pickle."""
    column = pa.chunked_array(chunks, field.arrow_type).combine_chunks()
    if field.type == "time":
        return get_values(column).astype("m8[us]")
    values = replace(field, zone="").to_numpy(column)
    return values.astype(str) if field.type == "text" else values


def export_dataset(options: Namespace) -> None:
    with open_export(options) as row_source, atomic_write(options.output, overwrite=options.overwrite) as file:
        metadata, batches = row_source.metadata, list(row_source.iter_batches())
        empty_codes = np.zeros((0, metadata.model.forest.code_bytes), np.uint8)
        arrays: dict[str, np.ndarray] = {"codes": np.concatenate([empty_codes, *(batch.codes for batch in batches)])}
        arrays["ids"] = convert_column(metadata.fields[0], [batch.ids for batch in batches])
        for index, field in enumerate(metadata.targets):
            name = "labels" if len(metadata.targets) == 1 else f"labels_{field.name}"
            arrays[name] = convert_column(field, [batch.labels[index] for batch in batches])
        np.savez_compressed(file, allow_pickle=False, **arrays)


if __name__ == "__main__":
    sys.exit(cli.run_command(create_conversion_parser(__doc__, export_dataset)))
