"""Writing and reading the model and the rows of an HDF5 or ERCP file."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat.core import sizes
from bpformat.core.batch import Batch, rebatch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.model import Model
from bpformat.core.row_source import RowSource
from bpformat.errors import attribute_corruption_to, parse_as
from bpformat.forest.layers import Layer
from bpformat.forest.structure import Forest
from bpformat.layouts.class_counts import ClassCounter
from bpformat.layouts.hdf5.columns import ColumnReader, ColumnWriter, list_column_paths
from bpformat.layouts.hdf5.matrix import MatrixWriter, verify_matrix
from bpformat.layouts.hdf5.store import EXTENSIONS_VERSION, VERSION, Hdf5Reader, Hdf5Writer, create_store
from bpformat.layouts.metadata import build_description, get_reader_flags, parse_metadata
from bpformat.layouts.validation import validate_batches, verify_batches
from bpformat.typing import Record, StrPath

_MAX_BATCH_ROWS = 1 << 16
_MAX_BATCH_BYTES = 1 << 24


def write_hdf5(
    path: StrPath,
    layout: Literal["hdf5", "ercp"],
    metadata: DatasetMetadata,
    batches: Iterable[Batch],
    *,
    overwrite: bool,
    threads: int | None,
) -> None:
    forest = metadata.model.forest
    class_counter = ClassCounter.for_new_file(metadata)
    batches = class_counter.count_batches(batches)
    with (
        create_store(path, overwrite=overwrite, threads=threads) as writer,
        tempfile.TemporaryFile(dir=Path(path).parent) as spool,
    ):
        codes_writer = writer.create_array("codes", np.uint8, forest.code_bytes)
        column_writers = [
            ColumnWriter(writer, column_paths, field, spool)
            for column_paths, field in zip(list_column_paths(metadata), metadata.fields, strict=True)
        ]
        matrix_writer = MatrixWriter(writer, forest, threads) if layout == "ercp" else None
        for batch in rebatch(batches, _compute_batch_size(metadata), sizes.MAX_CHUNK_COLUMN_BYTES):
            codes_writer.append_rows(batch.codes)
            for column_writer, column in zip(column_writers, batch.columns, strict=True):
                column_writer.append_values(column)
            if matrix_writer is not None:
                matrix_writer.append_codes(batch.codes)
        for column_writer in column_writers:
            column_writer.finish()
        if matrix_writer is not None:
            matrix_writer.finish()
        _write_model(writer, metadata.model)
        if blend := metadata.blend:
            writer.write_json("blend/record", blend.to_record())
            writer.write_array("blend/scores", np.frombuffer(blend.pack_scores(), np.uint8))
        writer.write_json("schema", metadata.model.schema.to_record())  # Next to the manifest, for `info`.
        metadata = class_counter.apply_to(metadata)
        writer.commit(
            {"layout": layout, "description": build_description(metadata, codes_writer.row_count)},
            EXTENSIONS_VERSION if get_reader_flags(metadata) else VERSION,
        )


def _write_model(writer: Hdf5Writer, model: Model) -> None:
    layers = {f"layers/{index}": layer.to_arrays() for index, layer in enumerate(model.layers)}
    for group, arrays in {"forest": model.forest.to_arrays(), **layers}.items():
        for name, array in arrays.items():
            writer.write_array(f"{group}/{name}", array)


def _compute_batch_size(metadata: DatasetMetadata) -> int:
    row_bytes = metadata.model.forest.code_bytes + 8 * len(metadata.fields)
    return max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_BYTES // row_bytes))


class Hdf5RowSource(RowSource):
    """The rows of an HDF5 or ERCP file. Each iteration reads them from the file again."""

    def __init__(self, reader: Hdf5Reader, description: Record, threads: int | None) -> None:
        with parse_as("forest"):
            forest = Forest.from_arrays(description["depth"], reader.read_group("forest"))
            layer_count = len(description.get("layers", ()))
            layers = [Layer.from_arrays(reader.read_group(f"layers/{index}")) for index in range(layer_count)]
        blend_parts = None
        if reader.has_array("blend/record"):
            blend_parts = reader.read_json("blend/record"), reader.open_array("blend/scores").read_all()
        metadata, row_count = parse_metadata(description, reader.read_json("schema"), forest, layers, blend_parts)
        super().__init__(metadata, row_count, threads)
        self._reader = reader
        reader.open_array("codes").check_type(np.uint8, row_count, forest.code_bytes)

    def iter_batches(self) -> Iterator[Batch]:
        return validate_batches(self._reader.path, self.metadata, self._read_batches())

    def verify(self) -> None:
        verify_batches(self._reader.path, self)
        if self._reader.manifest["layout"] == "ercp":
            code_batches = (batch.codes for batch in self.iter_batches())
            with attribute_corruption_to(self._reader.path):
                verify_matrix(self._reader, self.metadata.model.forest, code_batches, self.row_count, self.threads)

    def _read_batches(self) -> Iterator[Batch]:
        metadata = self.metadata
        codes_reader = self._reader.open_array("codes")
        column_readers = [
            ColumnReader(self._reader, column_paths, field, self.row_count)
            for column_paths, field in zip(list_column_paths(metadata), metadata.fields, strict=True)
        ]
        for row_range in split_range(self.row_count, _compute_batch_size(metadata)):
            row_count = row_range.stop - row_range.start
            row_bytes = sum(column_reader.prefetch_sizes(row_count) for column_reader in column_readers)
            for batch_range in sizes.split_by_bytes(np.broadcast_to(row_bytes, row_count)):
                length = batch_range.stop - batch_range.start
                yield Batch.from_columns(
                    codes_reader.read_rows(length),
                    [column_reader.read_values(length) for column_reader in column_readers],
                    len(metadata.targets),
                )
