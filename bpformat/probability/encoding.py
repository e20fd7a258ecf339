"""Dictionary encoding of a table's columns into domains and codes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.errors import InputError
from bpformat.probability.domain import ColumnDomain, normalize_negative_zero
from bpformat.probability.records import get_code_dtype
from bpformat.tables.arrays import get_values
from bpformat.tables.chunks import ArrowChunk, Chunk
from bpformat.tables.field import Field
from bpformat.tables.inference.column_types import TypedTable, infer_types
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, IntArray

type EncodedChunk = tuple[pa.Array, IntArray]
"""A dictionary of values, and each row's index into it."""


def encode_columns(table: Table, names: Sequence[ColumnName]) -> tuple[list[ColumnDomain], list[IntArray]]:
    """Return the domain and the codes of each named column. A domain may include unused categories."""
    positions = [table.find_column(name) for name in names]
    if len(set(positions)) < len(positions):
        raise InputError(f"columns must not name a column twice, got {list(names)!r:.200}.")
    with infer_types(table, positions, exact_positions=positions) as typed_table:
        fields = [typed_table.get_field(position) for position in positions]
        encoded_chunks = [
            [_encode_chunk(typed_table, chunk, position) for position in positions]
            for chunk in typed_table.iter_chunks(positions)
        ]
    chunks_by_column = zip(*encoded_chunks, strict=True)
    columns = [unify_dictionaries(field, chunks) for field, chunks in zip(fields, chunks_by_column, strict=True)]
    return [domain for domain, _ in columns], [codes for _, codes in columns]


def unify_dictionaries(field: Field, chunks: Sequence[EncodedChunk]) -> tuple[ColumnDomain, IntArray]:
    """Merge the dictionaries of `chunks` into one domain, and return it with the concatenated codes."""
    all_values = pa.concat_arrays([normalize_negative_zero(field.cast_column(dictionary)) for dictionary, _ in chunks])
    values = all_values.unique()
    sort_keys = pc.index_in(values, field.from_record_values(field.categories)) if field.is_categorical else values
    values = values.take(pc.array_sort_indices(sort_keys))
    code_map = get_values(pc.index_in(all_values, values)).astype(get_code_dtype(len(values)))
    offsets = lengths_to_offsets([len(dictionary) for dictionary, _ in chunks])
    codes = [code_map[offset:].take(indices) for offset, (_, indices) in zip(offsets[:-1], chunks, strict=True)]
    return ColumnDomain(field, values), np.concatenate(codes)


def _encode_chunk(typed_table: TypedTable, chunk: Chunk, position: int) -> EncodedChunk:
    """Dictionary-encode one column of a chunk. A categorical is already encoded, and is never materialized."""
    array = chunk.get_column(position)
    if not isinstance(array, pa.DictionaryArray):
        column_chunk = ArrowChunk({position: array}, chunk.row_count, chunk.parse_options)
        array = typed_table.read_column(column_chunk, position).dictionary_encode()
    dictionary, indices = array.dictionary, array.indices
    if indices.null_count:
        indices = indices.cast(pa.int32()).fill_null(len(dictionary))
        dictionary = pa.concat_arrays([dictionary, pa.nulls(1, dictionary.type)])
    return dictionary, get_values(indices).astype(get_code_dtype(len(dictionary)))
