"""Type aliases of the public API."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, Literal, NotRequired, Protocol, TypedDict, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.dataset as ds
    from scipy.sparse import sparray, spmatrix

StrPath = str | os.PathLike[str]
"""A file system path, or an fsspec URL such as ``s3://bucket/key``."""
StorageOptions = Mapping[str, Any]
"""The options of an fsspec file system, such as credentials, or such options by protocol."""
DatasetPath = StrPath | Sequence[StrPath]
"""A dataset file, a directory of shards, or a list of shards."""
DatasetSource = DatasetPath | IO[bytes]
"""A `DatasetPath`, or a dataset file that is open in binary mode."""
ColumnName = str | int
"""A column's name, or its position in a table without names."""
ColumnNames = ColumnName | Sequence[ColumnName]
"""One column or several."""

Task = Literal["classification", "regression"]
"""What is predicted."""
ForestKind = Literal["random", "extra", "boosted", "clustering"]
"""The training algorithm of a forest."""
Metric = Literal["hamming", "leaf", "ercp"]
"""The distance between two codes."""
Weights = Literal["uniform", "distance"]
"""The weighting of neighbors in a vote."""
Predictor = Literal["knn", "blend"]
"""The vote of the nearest neighbors, or its blend with the forest's leaf values."""
Layout = Literal["mapped", "archive", "hdf5", "ercp"]
"""The on-disk layout of a dataset."""
ColumnRole = Literal["feature", "target", "id", "kept", "dropped"]
"""The use of a source column."""
TableFormat = Literal["csv", "jsonl", "parquet", "arrow", "excel", "arff", "libsvm", "npy", "npz", "hdf5"]
"""The format of a table file."""
MissingLabels = Literal["error", "keep"]
"""Whether a row without a label is rejected, or stored without a vote."""
Lossless = bool | ColumnNames
"""Whether every column is stored exactly, or the features that are."""

TASKS: tuple[Task, ...] = get_args(Task)
FOREST_KINDS: tuple[ForestKind, ...] = get_args(ForestKind)
METRICS: tuple[Metric, ...] = get_args(Metric)
WEIGHTS: tuple[Weights, ...] = get_args(Weights)
PREDICTORS: tuple[Predictor, ...] = get_args(Predictor)
MISSING_LABELS: tuple[MissingLabels, ...] = get_args(MissingLabels)
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
TABLE_FORMATS: tuple[TableFormat, ...] = get_args(TableFormat)

type Record = dict[str, Any]
"""A map that is stored as, or was parsed from, msgpack or JSON."""


class ChunkedTable(Protocol):
    """A table that is read in chunks, as `bpformat.read_table` returns."""

    names: list[ColumnName]

    def iter_chunks(self, positions: Sequence[int] | None = None) -> Iterable[object]:
        """Iterate over chunks that contain at least the columns at `positions`."""


class ArrayConvertible(Protocol):
    """An object that `numpy.asarray` converts, such as a polars DataFrame."""

    def __array__(self) -> NDArray[Any]: ...


class ArrowStream(Protocol):
    """An object that implements the Arrow PyCapsule stream protocol, such as a DuckDB relation."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type TableLike = (
    StrPath
    | IO[bytes]
    | IO[str]
    | ArrowStream
    | ds.Dataset
    | ds.Scanner
    | ChunkedTable
    | pd.DataFrame
    | pa.Table
    | pa.RecordBatch
    | ArrayConvertible
    | sparray
    | spmatrix
    | Mapping[Any, object]
    | Iterable[TableLike | Sequence[object]]
)
"""A path, glob, file object, DataFrame, Arrow data, 2-D array, sparse matrix, dict, list of rows, or several."""

type ColumnLike = ArrayLike | pd.Series | pa.Array | pa.ChunkedArray | Iterable[object]
"""The values of one column."""

type TargetLike = ColumnNames | ColumnLike | pd.DataFrame | pa.Table
"""The names of the target columns, or the labels themselves."""

type IdsLike = ColumnLike | object
"""One row id or several."""

type Condition = str | ds.Expression
"""Text such as ``"year>=2020"``, or an Arrow expression."""

type WhereLike = Condition | Sequence[Condition] | ArrayLike
"""A condition, several that must all hold, or a boolean mask over the ids."""

type ForestLike = ForestKind | object
"""A training algorithm, a fitted scikit-learn, XGBoost or LightGBM model, or another dataset's ``forest``."""

type ClassWeight = Literal["balanced"] | Mapping[Any, float]
"""Equal total weight for every class, or a weight for each class."""

type Scoring = str | Callable[..., float]
"""A scikit-learn scorer or its name."""

type ValueArray = NDArray[Any] | pd.api.extensions.ExtensionArray
"""Ids or labels: a NumPy array, or a pandas extension array for a type that NumPy lacks."""

type Codes = NDArray[np.uint8]
"""Bit-packed codes of shape ``(n_rows, ceil(trees * depth / 8))``."""

type FloatArray = NDArray[np.floating[Any]]
"""An array of float32 or float64."""

type IntArray = NDArray[np.integer[Any]]
"""An array of integers."""


class ColumnInfo(TypedDict):
    """One source column in `DatasetInfo`. All but `class_counts` describe the table that the file was created from."""

    name: ColumnName
    dtype: str
    """Such as "int64", "text" or "category", or "unknown" for a dropped column that was never read."""
    role: ColumnRole
    lossless: bool
    reason: NotRequired[str]
    """Why a dropped column was left out."""
    sample_rows: NotRequired[int]
    """The number of rows from which the next three statistics were computed."""
    missing_rate: NotRequired[float]
    quantiles: NotRequired[list[float | str]]
    """Rounded quantiles at evenly spaced levels from 0 to 1, without the 4 most extreme values at each end."""
    category_counts: NotRequired[list[list[Any]]]
    """Pairs of category and count."""
    class_counts: NotRequired[list[list[Any]]]
    """Pairs of class and count, for the current rows."""


class DatasetInfo(TypedDict):
    """The result of `Dataset.info`. Every value is JSON-serializable."""

    path: str
    layout: str
    """One of `Layout`, or "shards"."""
    rows: int
    features: int
    task: Task | None
    targets: list[ColumnName]
    id: ColumnName | None
    """The id column, or None for automatic ids."""
    kept: list[ColumnName]
    columns: list[ColumnInfo]
    """Every source column, in source order."""
    forest: str
    """One of `ForestKind`, or "imported"."""
    trees: int
    depth: int
    k: int
    metric: Metric
    weights: Weights
    predictor: Predictor
    class_weight: str | list[list[object]] | None
    """The string "balanced", or pairs of class and weight."""
    layers: NotRequired[list[list[int]]]
    """The trees and depth of each lower layer of a deep forest."""
    code_bits: int
    bytes: int
    parts: dict[str, int]
    """The size in bytes of each component of the file."""
    source_bytes: int | None
    paper_ratio: float
    """``32 * features / code_bits``."""
    file_ratio: float | None
    """``source_bytes / bytes``."""
    tuning: Record
    metadata: Record
    shards: NotRequired[int]
    """The number of shards."""
