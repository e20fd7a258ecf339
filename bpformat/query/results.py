"""Conversion of ids and query results to and from NumPy, pandas and SciPy types."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from bpformat._utils.arrays import lengths_to_offsets
from bpformat._utils.validation import to_list
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import RowReader
from bpformat.errors import InputError
from bpformat.search.neighbors import Neighbors
from bpformat.tables.arrays import count_dimensions, decode_array, from_numpy, to_arrow
from bpformat.tables.field import Field
from bpformat.tables.frames import Column, make_names_unique
from bpformat.tables.ids import format_ids
from bpformat.typing import ColumnName, IdsLike, ValueArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def get_id_name(metadata: DatasetMetadata) -> ColumnName:
    """Return the name of the id column. As in `to_arrow`, automatic ids get a suffix if a stored column has theirs."""
    name: ColumnName = make_names_unique([*(field.name for field in metadata.fields[1:]), metadata.id_field.name])[-1]
    return name


def convert_ids(field: Field, ids: IdsLike) -> pa.Array:
    """Convert one id or a flat sequence of ids to the type of the id column."""
    dimension_count = count_dimensions(ids)
    if ids is None or dimension_count > 1:
        raise InputError(f"ids must be one id or a flat list of ids, got {ids!r:.40}.")
    is_array = isinstance(ids, pa.Array) or (hasattr(ids, "dtype") and dimension_count == 1)
    array = decode_array(to_arrow(ids if is_array else to_list(ids)))  # type: ignore[arg-type]
    if pa.types.is_boolean(array.type) and field.type != "bool":
        raise InputError("Expected ids, got a boolean mask; pass ds.ids[mask].")
    return field.cast_column(array)


def resolve_ids(row_reader: RowReader, ids: IdsLike | None) -> np.ndarray:
    """Return the row index of each id, or of every row for None."""
    if ids is None:
        return np.arange(row_reader.row_count)
    requested_ids = convert_ids(row_reader.metadata.id_field, ids)
    row_indices = row_reader.find_rows(requested_ids)
    if (is_unknown := row_indices < 0).any():
        raise InputError(f"The file has no id {format_ids(requested_ids.filter(from_numpy(is_unknown)))}.")
    return row_indices


def unwrap_single[Result](by_target: list[Result]) -> Result | list[Result]:
    return by_target[0] if len(by_target) == 1 else by_target


def stack_targets(by_target: list[ValueArray]) -> ValueArray:
    """Return a single array unchanged, and several as columns, of dtype object if their dtypes differ."""
    if len(by_target) == 1:
        return by_target[0]
    is_mixed = len({column.dtype for column in by_target}) > 1
    return np.stack([np.asarray(column, object if is_mixed else None) for column in by_target], axis=1)


def concatenate_targets(batches: list[list[Any]]) -> list[Any]:
    """Join the batches of each target."""
    return batches[0] if len(batches) == 1 else list(map(_concatenate_values, zip(*batches, strict=True)))


def _concatenate_values(arrays: Sequence[ValueArray]) -> ValueArray:
    if len(numpy_arrays := [array for array in arrays if isinstance(array, np.ndarray)]) == len(arrays):
        return np.concatenate(numpy_arrays)
    import pandas as pd

    return pd.concat(map(pd.Series, arrays)).array


def split_ragged(values: ValueArray, lengths: np.ndarray) -> np.ndarray:
    """Split `values` into an object array of arrays."""
    array = np.asarray(values)
    ranges = pairwise(lengths_to_offsets(lengths).tolist())
    return np.fromiter((array[start:stop] for start, stop in ranges), object, len(lengths))


def build_graph(neighbors: Neighbors, stored_row_count: int, with_distances: bool) -> "csr_array":
    from scipy.sparse import csr_array

    data = neighbors.distances.astype(np.float64) if with_distances else np.ones(len(neighbors.rows))
    index_type = np.int32 if max(stored_row_count, len(data)) < 1 << 31 else np.int64  # scikit-learn needs int32.
    offsets = lengths_to_offsets(neighbors.lengths).astype(index_type)
    return csr_array((data, neighbors.rows.astype(index_type), offsets), (len(neighbors.lengths), stored_row_count))


def read_columns(row_reader: RowReader, positions: Iterable[int]) -> list[Column]:
    """Read the complete stored columns at `positions`, for `build_frame`."""
    fields = row_reader.metadata.fields
    return [
        (fields[position].name, fields[position].to_pandas_array(row_reader.read_column(position)))
        for position in positions
    ]
