"""The methods of `Dataset` that return stored values, or what the codes retain of them."""

from collections.abc import Sized
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from bpformat.api.dataset.base import DatasetBase
from bpformat.errors import InputError
from bpformat.query import results
from bpformat.query.export import Export
from bpformat.query.queries import encode_queries
from bpformat.typing import (
    ColumnNames,
    IdsLike,
    TableLike,
    WhereLike,
)

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import csr_array


class ValuesMixin(DatasetBase):
    def to_arrow(
        self,
        columns: ColumnNames | None = None,
        *,
        ids: IdsLike | None = None,
        where: WhereLike | None = None,
        with_ids: bool = False,
    ) -> pa.Table:
        """Read exactly stored columns in their source types. For a lossless file, this is the source table.

        Parameters
        ----------
        columns : str, int or list of these, optional
            The columns. The default is every exactly stored column, in the order of the source table.
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of the rows, in the order to return them. The default is every row.
        where : WhereLike, optional
            Selects rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `Dataset.ids`.
        with_ids : bool, default False
            Whether to include the ids, as the first column unless it is selected anyway.

        Returns
        -------
        pyarrow.Table
            The values, which are never approximations.

        Raises
        ------
        InputError
            If a column is not stored exactly or an id does not exist.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"x": [0.5, 1.5, 2.5], "y": ["a", "a", "b"]}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", lossless=True, overwrite=True)
        >>> ds.to_arrow().to_pydict()
        {'x': [0.5, 1.5, 2.5], 'y': ['a', 'a', 'b']}
        """
        return Export(self._engine, columns, ids, where, with_ids).to_reader().read_all()

    def to_pandas(
        self,
        columns: ColumnNames | None = None,
        *,
        ids: IdsLike | None = None,
        where: WhereLike | None = None,
        with_ids: bool = False,
    ) -> "pd.DataFrame":
        """Read exactly stored columns as a DataFrame with their source dtypes.

        Parameters
        ----------
        columns : str, int or list of these, optional
            The columns. The default is every exactly stored column, in the order of the source table.
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of the rows, in the order to return them. The default is every row.
        where : WhereLike, optional
            Selects rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `Dataset.ids`.
        with_ids : bool, default False
            Whether to include the ids, as the first column unless it is selected anyway.

        Returns
        -------
        DataFrame
            The values, with a default index.

        Raises
        ------
        InputError
            If a column is not stored exactly or an id does not exist.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"x": [0.5, 1.5, 2.5], "y": ["a", "a", "b"]}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", lossless=True, overwrite=True)
        >>> ds.to_pandas(ids=[2, 0], with_ids=True)
           id    x  y
        0   2  2.5  b
        1   0  0.5  a
        """
        return Export(self._engine, columns, ids, where, with_ids).to_pandas()

    def to_batches(
        self,
        columns: ColumnNames | None = None,
        *,
        ids: IdsLike | None = None,
        where: WhereLike | None = None,
        with_ids: bool = False,
    ) -> pa.RecordBatchReader:
        """Stream exactly stored columns in bounded memory.

        Parameters
        ----------
        columns : str, int or list of these, optional
            The columns. The default is every exactly stored column, in the order of the source table.
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of the rows, in the order to return them. The default is every row.
        where : WhereLike, optional
            Selects rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `Dataset.ids`.
        with_ids : bool, default False
            Whether to include the ids, as the first column unless it is selected anyway.

        Returns
        -------
        pyarrow.RecordBatchReader
            An iterable of record batches. It reads the snapshot that was current when it was created.

        Raises
        ------
        InputError
            If a column is not stored exactly or an id does not exist.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"x": [0.5, 1.5, 2.5], "y": ["a", "a", "b"]}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", lossless=True, overwrite=True)
        >>> [batch.num_rows for batch in ds.to_batches()]
        [3]
        """
        return Export(self._engine, columns, ids, where, with_ids).to_reader()

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        """Export `to_batches` through the Arrow PyCapsule protocol, which DuckDB, polars and pandas read."""
        return self.to_batches().__arrow_c_stream__(requested_schema)

    def decode(self, ids: IdsLike | None = None) -> "pd.DataFrame":
        """Return the feature values: exact where `lossless` stored them, and otherwise estimated.

        An estimate is the most probable category, or the median, within the code's bounds.

        Parameters
        ----------
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of stored rows. The default is every row.

        Returns
        -------
        DataFrame of shape (n_ids, n_features)
            Indexed by id. The rows encode to the stored codes, and ``attrs["lossy"]`` is true if any is an estimate.
            An estimate is missing if no path tested the feature.

        Raises
        ------
        InputError
            If an id does not exist or the model is a deep forest.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> bool((ds.encode(ds.decode()) == ds.codes()).all())
        True
        """
        import pandas as pd

        from bpformat.query.decoding import decode_features

        engine = self._engine
        row_indices = results.resolve_ids(engine.row_reader, ids)
        row_reader, positions = engine.row_reader, engine.metadata.exact_features.values()
        exact_columns = {position: row_reader.take_values(position, row_indices) for position in positions}
        frames = decode_features(row_reader, row_reader.take_codes(row_indices), exact_columns)
        return pd.concat(frames).set_axis(pd.Index(engine.take_ids(row_indices)))

    def bounds(self, ids: IdsLike | None = None) -> "pd.DataFrame":
        """List the bounds that the stored codes put on each feature.

        Parameters
        ----------
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of stored rows. The default is every row.

        Returns
        -------
        DataFrame
            One row per ``id`` and ``column``. A value is greater than ``low`` and at most ``high``, or is one
            of ``categories``; each is missing where it does not apply. The flags ``tested``, ``may_be_missing`` and
            ``must_be_missing`` follow.

        Raises
        ------
        InputError
            If an id does not exist or the model is a deep forest.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.bounds([0])[["id", "column", "tested"]]
           id column  tested
        0   0      x    True
        """
        from bpformat.query.decoding import build_bounds_frame

        engine = self._engine
        row_indices = results.resolve_ids(engine.row_reader, ids)
        codes = engine.row_reader.take_codes(row_indices)
        return build_bounds_frame(engine.metadata.model, codes, engine.take_ids(row_indices), self.threads)

    def explain(self, id: object) -> str:
        """Format the code of one stored or new row as a readable rule.

        Parameters
        ----------
        id : scalar or TableLike
            The id of a stored row; or a new row, as a dict, a Series or a table of one row.

        Returns
        -------
        str
            One condition for each feature that the row's paths test. It ends with "(or missing)" if the feature had
            missing values, and a missing value takes the same paths.

        Raises
        ------
        InputError
            If the id does not exist, the table does not have one row, or the model is a deep forest.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> print(ds.explain(0))
        x <= ...
        >>> print(ds.explain({"x": 7}))
        x > ...
        """
        from bpformat.query.decoding import format_code_rules

        engine = self._engine
        if isinstance(id, str | bytes) or not isinstance(id, Sized) or getattr(id, "ndim", None) == 0:
            codes = engine.row_reader.take_codes(results.resolve_ids(engine.row_reader, [id]))
            return format_code_rules(engine.metadata, codes)[0]
        chunks = [
            queries for queries, _ in encode_queries(engine.metadata.model, cast(TableLike, id), (), self.threads)
        ]
        if (row_count := sum(map(len, chunks))) != 1:
            raise InputError(f"explain takes one id or one row, got {row_count} rows.")
        return format_code_rules(engine.metadata, chunks[0].codes, feature_matrix=chunks[0].feature_matrix)[0]

    def retention(self) -> "pd.DataFrame":
        """Measure how much of each feature the stored codes retain.

        Returns
        -------
        DataFrame of shape (n_features, 3)
            The fractions of rows in which the feature is ``pinned`` to one value, only ``bounded``, and ``untested``.

        Raises
        ------
        InputError
            If the model is a deep forest.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.retention().columns.tolist()
        ['pinned', 'bounded', 'untested']
        """
        from bpformat.query.decoding import compute_retention

        engine = self._engine
        code_batches = (batch.codes for batch in engine.row_reader.iter_batches())
        return compute_retention(engine.metadata.model, code_batches, self.threads)

    def ercp(self, ids: IdsLike | None = None) -> "csr_array":
        """Build the node-indicator (ERCP) matrix of stored rows.

        Parameters
        ----------
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of stored rows. The default is every row.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_ids, n_nodes)
            An entry is one where the row passes through the node.

        Raises
        ------
        InputError
            If an id does not exist.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.ercp([0, 1]).shape[0]
        2
        """
        from bpformat.forest.ercp import build_node_indicator
        from bpformat.forest.paths import codes_to_leaves

        engine = self._engine
        forest = engine.metadata.model.forest
        codes = engine.row_reader.take_codes(results.resolve_ids(engine.row_reader, ids))
        return build_node_indicator(forest, codes_to_leaves(forest, codes, self.threads), self.threads)
