"""Probable values, bounds and retention as DataFrames."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from bpformat._utils.parallel import map_parallel, resolve_thread_count
from bpformat.core.model import Model
from bpformat.core.row_source import RowReader
from bpformat.query.decoding.distributions import load_distributions
from bpformat.query.decoding.feature_bounds import iter_feature_bounds, split_codes
from bpformat.query.decoding.probable_values import choose_probable_values
from bpformat.tables.frames import build_frame
from bpformat.typing import Codes, ColumnName, IntArray, ValueArray

_MAX_THREADS = 4  # Each thread holds a chunk of bounds in memory, and more would only wait for the GIL.
_BOUNDS_COLUMNS = ("low", "high", "categories", "tested", "may_be_missing", "must_be_missing")


def decode_features(
    row_reader: RowReader, codes: Codes, exact_columns: Mapping[int, pa.Array] | None = None
) -> Iterator[pd.DataFrame]:
    """Yield chunks of rows that encode to `codes`: `exact_columns`, by stored position, and probable values."""
    model, fields, row_offset = row_reader.metadata.model, row_reader.metadata.fields, 0
    for chunk in split_codes(model, codes):
        columns: dict[ColumnName, ValueArray] = {
            fields[position].name: fields[position].to_pandas_array(column.slice(row_offset, len(chunk)))
            for position, column in (exact_columns or {}).items()
        }
        if is_lossy := len(columns) < len(model.schema.names):
            feature_bounds = iter_feature_bounds(model, chunk, row_reader.threads)
            for bounds, distribution in zip(feature_bounds, load_distributions(row_reader), strict=True):
                if (feature := bounds.feature).name not in columns:
                    columns[feature.name] = feature.to_pandas_array(choose_probable_values(bounds, distribution))
        frame = build_frame([(name, columns[name]) for name in model.schema.names], len(chunk))
        frame.attrs["lossy"] = is_lossy  # pandas and pyarrow copy `attrs` to Arrow and Parquet metadata.
        yield frame
        row_offset += len(chunk)


def build_bounds_frame(model: Model, codes: Codes, ids: ValueArray, threads: int | None) -> pd.DataFrame:
    """Return the bounds in long format, with one row per id and feature."""
    chunks_by_column: dict[str, list[np.ndarray]] = {name: [] for name in _BOUNDS_COLUMNS}
    for chunk in split_codes(model, codes):
        arrays_by_feature = [
            (
                *(values[bounds.bound_indices] for values in (*bounds.decode_endpoints(), bounds.decode_categories())),
                bounds.tested,
                bounds.may_be_missing,
                bounds.must_be_missing,
            )
            for bounds in iter_feature_bounds(model, chunk, threads)
        ]
        for name, arrays in zip(_BOUNDS_COLUMNS, zip(*arrays_by_feature, strict=True), strict=True):
            chunks_by_column[name].append(np.stack(arrays, axis=1).ravel())
    feature_names = np.array(model.schema.names, object)
    frame = pd.DataFrame({"id": ids.repeat(len(feature_names)), "column": np.tile(feature_names, len(codes))})
    frame = frame.assign(**{name: np.concatenate(chunks) for name, chunks in chunks_by_column.items()})
    has_bin_edges = any(feature.bin_edges is not None for feature in model.schema.features)
    return frame if has_bin_edges else frame.astype({"low": float, "high": float})


def compute_retention(model: Model, batches: Iterable[Codes], threads: int | None) -> pd.DataFrame:
    """Return, for each feature, the fractions of rows whose code determines it, bounds it, and does not test it."""

    def count_rows(codes: Codes) -> IntArray:
        feature_bounds = iter_feature_bounds(model, codes, threads=1)
        return np.array([(bounds.is_pinned().sum(), bounds.tested.sum(), len(codes)) for bounds in feature_bounds])

    chunks = (chunk for codes in batches for chunk in split_codes(model, codes))
    chunk_counts = map_parallel(count_rows, chunks, min(resolve_thread_count(threads), _MAX_THREADS))
    pinned, tested, total = sum(chunk_counts, np.zeros((len(model.schema.features), 3))).T
    fractions = np.array([pinned, tested - pinned, total - tested]) / np.maximum(total, 1)
    return pd.DataFrame(fractions.T, pd.Index(model.schema.names, name="column"), ["pinned", "bounded", "untested"])
