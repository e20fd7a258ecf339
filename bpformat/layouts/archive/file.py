"""Reading and writing archives, which hold the same data as mapped files in as few bytes as possible."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from bpformat import container
from bpformat.container import Section, Snapshot
from bpformat.container.superblock import EXTENSIONS_FLAG
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import RowSource
from bpformat.errors import attribute_corruption_to, check_integrity, parse_as
from bpformat.layouts.archive.chunks import compute_rows_per_chunk
from bpformat.layouts.archive.forest import pack_forest, unpack_forest
from bpformat.layouts.archive.packing import pack_chunks
from bpformat.layouts.archive.rows import ArchiveRowSource, ChunkReader
from bpformat.layouts.archive.value_chunks import ValueChunkReader
from bpformat.layouts.archive.value_rows import ValueArchiveRowSource
from bpformat.layouts.class_counts import ClassCounter
from bpformat.layouts.metadata import get_reader_flags, read_metadata, write_metadata
from bpformat.typing import Record, StrPath


def write_archive(
    path: StrPath,
    metadata: DatasetMetadata,
    batches: Iterable[Batch],
    *,
    overwrite: bool = False,
    threads: int | None = None,
) -> None:
    """Write an archive. Its bytes depend on neither `threads` nor the sizes of `batches`."""
    class_counter = ClassCounter.for_new_file(metadata)
    packed_chunks = pack_chunks(metadata, class_counter.count_batches(batches), Path(path).parent, threads)
    with (
        container.create_container(path, overwrite=overwrite, growable=False, threads=threads) as writer,
        closing(packed_chunks),
    ):
        row_count, chunks = 0, []
        for chunk_row_count, sections in packed_chunks:
            row_count += chunk_row_count
            chunks.append(
                {name: data if isinstance(data, int) else writer.add_section(data) for name, data in sections.items()}
            )
        entries = write_metadata(writer, class_counter.apply_to(metadata), row_count, pack_forest)
        reader_flags = EXTENSIONS_FLAG if _has_extended_chunks(metadata, chunks) else get_reader_flags(metadata)
        writer.commit({"layout": "archive", **entries, "chunks": chunks}, reader_flags)


def _has_extended_chunks(metadata: DatasetMetadata, chunks: list[Record]) -> bool:
    return metadata.is_extended or any("rows" in chunk for chunk in chunks)


def read_archive(snapshot: Snapshot, threads: int | None = None) -> RowSource:
    """Read an archive's metadata, without decoding any rows."""
    with attribute_corruption_to(snapshot.path), parse_as("manifest"):
        metadata, row_count = read_metadata(snapshot, unpack_forest)
        chunks = list(snapshot.manifest["chunks"])
        if _has_extended_chunks(metadata, chunks):
            reader = ValueChunkReader(snapshot, metadata, chunks, threads)
            check_integrity(reader.row_offsets[-1] == row_count, f"the chunks do not contain {row_count} rows")
            return ValueArchiveRowSource(snapshot.path, metadata, reader, threads)
        # Each chunk needs a distinct section, so the file size bounds the row count that a file can declare.
        sections = {chunk["codes"] for chunk in chunks if isinstance(chunk["codes"], Section)}
        expected_count = -(-row_count // compute_rows_per_chunk(metadata))
        check_integrity(
            len(sections) == len(chunks) == expected_count,
            f"expected {expected_count} chunks for {row_count} rows, "
            f"got {len(chunks)} with {len(sections)} distinct codes sections",
        )
    return ArchiveRowSource(ChunkReader(snapshot, metadata, chunks, row_count, threads))
