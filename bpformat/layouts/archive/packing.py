"""The choice between the chunks of format 1, which have a fixed row count, and extended chunks."""

import itertools
import pickle
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from bpformat._utils.parallel import map_parallel
from bpformat.core import sizes
from bpformat.core.batch import Batch, rebatch
from bpformat.core.metadata import DatasetMetadata
from bpformat.layouts.archive.chunks import ChunkCoder, ChunkSections, compute_rows_per_chunk
from bpformat.layouts.archive.value_chunks import compute_max_chunk_rows, pack_value_chunk
from bpformat.layouts.archive.values import compute_chunk_rows

type PackedChunks = Generator[tuple[int, ChunkSections]]
"""The row count and the sections of each chunk."""

_MAX_FIXED_BYTES_PER_VALUE = 8


def pack_chunks(
    metadata: DatasetMetadata, batches: Iterable[Batch], spool_directory: Path, threads: int | None
) -> PackedChunks:
    """Encode chunks that release 1.0 can read, unless the dataset is extended or a chunk would have too much text."""
    if metadata.is_extended:
        return _pack_extended_chunks(metadata, batches, sizes.MAX_CHUNK_COLUMN_BYTES, threads)
    chunk_rows = compute_rows_per_chunk(metadata)
    max_bytes = sizes.MAX_CHUNK_COLUMN_BYTES + _MAX_FIXED_BYTES_PER_VALUE * len(metadata.fields) * chunk_rows
    batches = rebatch(batches, chunk_rows, max_bytes)
    if any(field.type == "text" for field in metadata.fields):
        return _pack_text_chunks(metadata, batches, max_bytes, spool_directory, threads)
    return ChunkCoder(metadata, threads).pack(batches)


def _pack_text_chunks(
    metadata: DatasetMetadata, batches: Iterator[Batch], max_bytes: int, spool_directory: Path, threads: int | None
) -> PackedChunks:
    """Spool chunks of format 1, because they must be recoded as extended chunks if any batch reaches `max_bytes`."""
    oversized_batches: list[Batch] = []

    def iter_small_batches() -> Iterator[Batch]:
        for batch in batches:
            if batch.column_bytes >= max_bytes:
                oversized_batches.append(batch)
                return
            yield batch

    with (
        tempfile.SpooledTemporaryFile(sizes.MAX_BATCH_BYTES, dir=str(spool_directory)) as spool,
        closing(ChunkCoder(metadata, threads).pack(iter_small_batches())) as chunks,
    ):
        chunk_count = 0
        for chunk in chunks:
            pickle.dump(chunk, spool)
            chunk_count += 1
        spool.seek(0)
        spooled_chunks = (pickle.load(spool) for _ in range(chunk_count))
        if oversized_batches:
            decoded_batches = ChunkCoder(metadata, threads).unpack(spooled_chunks)
            all_batches = itertools.chain(decoded_batches, oversized_batches, batches)
            # Each thread holds several copies of its chunk's text, and zstd gains little from a longer one.
            yield from _pack_extended_chunks(metadata, all_batches, sizes.MAX_CHUNK_COLUMN_BYTES // 4, threads)
        else:
            yield from spooled_chunks


def _pack_extended_chunks(
    metadata: DatasetMetadata, batches: Iterable[Batch], max_bytes: int, threads: int | None
) -> PackedChunks:
    chunk_rows = min(compute_chunk_rows(len(metadata.fields)), compute_max_chunk_rows(metadata))
    yield from map_parallel(
        lambda batch: (len(batch), pack_value_chunk(metadata, batch, threads)),
        rebatch(batches, chunk_rows, max_bytes),
        threads,
    )
