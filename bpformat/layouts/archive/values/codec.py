"""The layout of a chunk's coded columns (`spec/values.md`, section 1)."""

import itertools
from collections.abc import Sequence
from compression import zstd

import numpy as np
import pyarrow as pa

from bpformat._utils import limits
from bpformat._utils.parallel import map_parallel
from bpformat.errors import CorruptFileError, check_integrity
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.floats import BINARY_ENCODING
from bpformat.layouts.archive.integers import code_runs, code_symbols, code_words
from bpformat.layouts.archive.values.column import MAX_GRID_SIZE, Column, Storage
from bpformat.layouts.archive.values.conversion import to_array, to_column
from bpformat.layouts.archive.values.dependencies import HIDDEN, apply_lookup_table, arrange_columns, build_lookup_table
from bpformat.layouts.archive.values.model import code_indices
from bpformat.layouts.archive.values.plan import PLAN_DTYPE, PLAN_SIZE, Sources, validate_plan
from bpformat.layouts.archive.values.planner import choose_plan
from bpformat.tables.field import Field

_PREFIX_SIZE = 4
_LOCATION_SIZE = 3  # The field index, the size of the stream and the size of the zstd frame.
_RECORD_SIZE = _LOCATION_SIZE + Column.HEADER_SIZE + PLAN_SIZE
_TEXT_LEVEL = 9
_PLANE_LEVEL = 1


def compute_chunk_rows(column_count: int) -> int:
    """Return the recommended number of rows in a chunk of `column_count` columns."""
    return max(1024, min(3 << 15, (1 << 23) // max(column_count, 1)))


def encode_columns(fields: Sequence[Field], arrays: Sequence[pa.Array], threads: int | None = 1) -> bytes:
    """Compress arrays of equal length, which have the types of `fields`. The result does not depend on `threads`."""
    pairs = zip(fields, arrays, strict=True)
    arranged = arrange_columns(list(map_parallel(lambda pair: to_column(*pair), pairs, threads)))
    columns = [column for _, column in arranged]
    empty_sources = Sources.create_empty(len(arrays[0]) if arrays else 0)
    tasks = zip(columns, itertools.accumulate(columns, Sources.add_column, initial=empty_sources), strict=False)
    results = map_parallel(lambda task: _encode_column(*task), tasks, threads)
    records: list[list[int]] = []
    payloads: list[bytes] = []
    for (field_index, column), (plan, stream, frame) in zip(arranged, results, strict=True):
        records.append([field_index - len(records), len(stream), len(frame), *column.header, *plan])
        payloads += [stream, frame]
    coder = ArithmeticCoder()
    _code_records(coder, np.array(records, np.int64).reshape(-1, _RECORD_SIZE), len(fields))
    header = coder.finish()
    return b"".join([len(header).to_bytes(_PREFIX_SIZE, "little"), header, *payloads])


def decode_columns(
    fields: Sequence[Field], data: bytes | np.ndarray, row_count: int, threads: int | None = 1
) -> list[pa.Array]:
    """Invert `encode_columns`, or raise `CorruptFileError`."""
    data = bytes(data)
    offset = _PREFIX_SIZE + int.from_bytes(data[:_PREFIX_SIZE], "little")
    coder = ArithmeticCoder(data[_PREFIX_SIZE:offset])
    records = _code_records(coder, np.zeros((0, _RECORD_SIZE), np.int64), len(fields))
    coder.finish()
    field_indices = (records[:, 0] + np.arange(len(records))).tolist()
    is_permutation = sorted(index for index in field_indices if index != HIDDEN) == list(range(len(fields)))
    check_integrity(is_permutation, f"the coded columns do not match the {len(fields)} fields")
    sizes = records[:, 1:_LOCATION_SIZE].ravel().tolist()
    check_integrity(
        min(sizes, default=0) >= 0 and offset + sum(sizes) == len(data),
        f"the sizes of the coded columns do not sum to {len(data) - offset} bytes",
    )
    payloads = (data[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=offset)))
    sources, columns = Sources.create_empty(row_count), {}
    for field_index, record in zip(field_indices, records, strict=True):
        is_text = field_index != HIDDEN and fields[field_index].type == "text"
        columns[field_index] = _decode_column(record, next(payloads), next(payloads), is_text, sources)
        sources = sources.add_column(columns[field_index])
    return list(map_parallel(lambda index: to_array(fields[index], columns[index]), range(len(fields)), threads))


def _code_records(coder: ArithmeticCoder, records: np.ndarray, field_count: int) -> np.ndarray:
    """Code int64[column, attribute], one attribute at a time. When decoding, return a new array."""
    (count,) = code_words(coder, np.array([len(records)]))
    check_integrity(field_count <= count <= 2 * field_count, f"{field_count} fields have {count} coded columns")
    values = np.zeros(count * _RECORD_SIZE, np.int64) if coder.is_decoding else records.flatten("F")
    zigzag = code_words(coder, values << 1 ^ values >> 63)
    return ((zigzag.view(np.uint64) >> 1).view(np.int64) ^ -(zigzag & 1)).reshape(_RECORD_SIZE, count).T.copy()


def _encode_column(column: Column, sources: Sources) -> tuple[np.ndarray, bytes, bytes]:
    """Return the column's plan as int64[PLAN_SIZE], its stream and its zstd frame."""
    plans, coder = np.zeros(1, PLAN_DTYPE), ArithmeticCoder()
    if column.is_modeled:
        choose_plan(plans[0], column, sources)
    _code_stream(coder, column, plans[0], sources)
    frame = zstd.compress(column.blob, _TEXT_LEVEL if column.is_text else _PLANE_LEVEL) if column.blob else b""
    return plans.view(np.int64), coder.finish(), frame


def _decode_column(record: np.ndarray, stream: bytes, frame: bytes, is_text: bool, sources: Sources) -> Column:
    row_count = sources.summaries.shape[1]
    column = Column(*record[_LOCATION_SIZE:-PLAN_SIZE].tolist())
    column.is_text = is_text
    plan = record[-PLAN_SIZE:].view(PLAN_DTYPE)[0]
    _validate_header(column, row_count, sources)
    validate_plan(plan, column, len(sources.columns))
    column.indices, column.exceptions = np.zeros(row_count, np.int64), np.zeros(column.exception_count, np.int64)
    coder = ArithmeticCoder(stream)
    _code_stream(coder, column, plan, sources)
    coder.finish()
    if is_text:
        lengths = column.entries
        is_valid = ((lengths >= 0) & (lengths <= limits.MAX_UNPACKED_BYTES)).all()
        check_integrity(
            is_valid and lengths.sum() <= limits.MAX_UNPACKED_BYTES,
            f"the text lengths of a column are negative or exceed {limits.MAX_UNPACKED_BYTES} bytes",
        )
        column.blob = _decompress_frame(frame, int(lengths.sum()))
    else:
        column.blob = _decompress_frame(frame, 7 * row_count)
    return column


def _validate_header(column: Column, row_count: int, sources: Sources) -> None:
    max_counts: dict[int, int] = {
        Storage.DICTIONARY: row_count,
        Storage.GRID: -1 if column.is_text else MAX_GRID_SIZE,
        Storage.PLAIN: 1 if column.is_text else -1,
    }
    is_valid = (
        0 <= column.count <= max_counts.get(column.storage, -1)
        and {column.has_nulls, column.is_float32} <= {0, 1}
        and 0 <= column.exception_count <= (0 if column.is_text else row_count)
        and column.index_count >= min(row_count, 1)
        and 0 <= column.encoding <= BINARY_ENCODING
        and 0 <= column.fill_index < max(column.count, 1)
        and 0 <= column.key_distance <= len(sources.columns)
        and (not column.key_distance or sources.columns[-column.key_distance].index_count <= row_count)
    )
    check_integrity(is_valid, f"a column of {row_count} rows has the invalid header {column.header}")


def _code_stream(coder: ArithmeticCoder, column: Column, plan: np.void, sources: Sources) -> None:
    """Code everything but the column's header and blob. When decoding, fill `column`."""

    def get_entries(count: int) -> np.ndarray:
        return np.zeros(count, np.int64) if coder.is_decoding else column.entries

    def code_run(values: np.ndarray) -> np.ndarray:
        return code_runs(coder, values, np.array([len(values)]), np.array([1]))

    code_run(column.exceptions)
    if column.storage == Storage.DICTIONARY and not column.is_text:
        column.entries = code_run(get_entries(column.count))
        check_integrity((column.entries[1:] > column.entries[:-1]).all(), "a dictionary is not increasing")
    if column.is_modeled:
        code_indices(coder, column, plan, sources)
    elif column.key_distance:
        key = sources.columns[-column.key_distance]
        table = np.zeros(key.index_count, np.int64) if coder.is_decoding else build_lookup_table(key, column)
        code_symbols(coder, table, max(column.index_count - 1, 0))
        if coder.is_decoding:
            column.indices = apply_lookup_table(table, key, column)
    elif coder.is_decoding:
        column.indices[:] = -column.special_count
    if column.is_text:
        count = int((column.indices >= 0).sum()) if column.storage == Storage.PLAIN else column.count
        column.entries = code_words(coder, get_entries(count))


def _decompress_frame(frame: bytes, max_size: int) -> bytes:
    if not frame:
        return b""
    decompressor = zstd.ZstdDecompressor()
    try:
        blob = decompressor.decompress(frame, max_size + 1)
    except zstd.ZstdError as error:
        raise CorruptFileError(f"a column has invalid zstd data ({error})") from None
    is_complete = decompressor.eof and not decompressor.unused_data and len(blob) <= max_size
    check_integrity(is_complete, f"a column's zstd data is not one frame of at most {max_size} bytes")
    return blob
