"""The methods of `Dataset` that find stored rows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bpformat._utils.validation import validate_choice
from bpformat.api.dataset.base import DatasetBase
from bpformat.errors import InputError
from bpformat.query import results
from bpformat.query.engine import require_table
from bpformat.query.queries import attach_values
from bpformat.search.neighbors import Neighbors
from bpformat.typing import (
    Codes,
    ColumnName,
    ColumnNames,
    IdsLike,
    Metric,
    TableLike,
    Weights,
    WhereLike,
)

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import csr_array


class SearchMixin(DatasetBase):
    def encode(self, rows: TableLike) -> Codes:
        """Encode rows with the file's forest.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns)
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these.

        Returns
        -------
        ndarray of uint8 of shape (n_queries, ceil(trees * depth / 8))
            Bit-packed codes, as `numpy.packbits` returns and faiss accepts.

        Raises
        ------
        InputError
            If `rows` does not match the features.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.encode({"x": [1, 6]}).shape
        (2, 50)
        """
        chunks = list(self._engine.encode(self._resolve_urls(rows)))
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def codes(self, ids: IdsLike | None = None) -> Codes:
        """Return the codes of stored rows.

        Parameters
        ----------
        ids : scalar or array-like of shape (n_ids,), optional
            The ids of stored rows. The default is every row.

        Returns
        -------
        ndarray of uint8 of shape (n_ids, ceil(trees * depth / 8))
            Bit-packed codes.

        Raises
        ------
        InputError
            If an id does not exist.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.codes([0, 1]).shape
        (2, 50)
        """
        row_reader = self._engine.row_reader
        return row_reader.take_codes(results.resolve_ids(row_reader, ids))

    def search(
        self,
        codes: ArrayLike,
        k: int | None = None,
        *,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: Mapping[ColumnName, object] | None = None,
        before: Mapping[ColumnName, object] | None = None,
        recall: float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the stored rows nearest to bit-packed codes.

        Parameters
        ----------
        codes : ndarray of uint8 of shape (n_queries, code_bytes) or (code_bytes,)
            Codes as `encode` returns them.
        k : int, optional
            The number of neighbors. The default is stored in the file.
        metric : {"hamming", "leaf", "ercp"}, optional
            Counts differing bits, trees with different leaves, or nodes on only one of the two paths. The default is
            stored in the file.
        where : WhereLike, optional
            Selects the candidate rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `ids`.
        match_on : dict, optional
            Maps exactly stored columns to the value that a candidate must equal: one for each code, or one for all.
        before : dict, optional
            Likewise maps one column to the value that a candidate must be less than.
        recall : float, default 1.0
            Below 1, allows a faster search that finds about this fraction of the true neighbors.

        Returns
        -------
        distances : ndarray of int64 of shape (n_queries, k)
            Sorted by distance, then by insertion order. There are fewer than `k` columns if there are fewer candidates.
        ids : ndarray of shape (n_queries, k)
            The ids of the neighbors. With `match_on` or `before`, both results are object arrays of shape
            (n_queries,) that hold one array of up to `k` values for each query.

        Raises
        ------
        InputError
            If `codes` has the wrong dtype or shape, or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> distances, ids = ds.search(ds.codes([0]), k=1)
        >>> distances, ids
        (array([[0]]), array([[0]]))
        """
        engine, codes = self._engine, np.asarray(codes)
        code_bytes = engine.metadata.model.forest.code_bytes
        if codes.dtype != np.uint8 or codes.ndim not in (1, 2) or codes.shape[-1] != code_bytes:
            raise InputError(
                f"codes must be uint8[n_queries, {code_bytes}], as encode returns, "
                f"got {codes.dtype}{list(codes.shape)}; for rows of a table, use kneighbors."
            )
        codes = codes if codes.ndim == 2 else codes[None]
        if match_on is None and before is None:
            return engine.search_codes(engine.plan(k, metric, where=where, recall=recall), codes)
        match_on, before = ({} if option is None else option for option in (match_on, before))
        if not (isinstance(match_on, Mapping) and isinstance(before, Mapping) and len(before) <= 1):
            raise InputError(
                "Codes have no columns, so match_on must be a dict from columns to values, and before a dict of one."
            )
        before_column = next(iter(before), None)
        plan = engine.plan(k, metric=metric, where=where, match_on=list(match_on), before=before_column, recall=recall)
        values = [*match_on.values(), *before.values()]
        return engine.find_kneighbors(plan, [attach_values(codes, plan.query.filter_columns, values)])

    def kneighbors(
        self,
        rows: TableLike,
        k: int | None = None,
        *,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the stored rows nearest to each query row. This equals ``search(encode(rows))``.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns)
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these.
        k : int, optional
            The number of neighbors. The default is stored in the file.
        metric : {"hamming", "leaf", "ercp"}, optional
            Counts differing bits, trees with different leaves, or nodes on only one of the two paths. The default is
            stored in the file.
        where : WhereLike, optional
            Selects the candidate rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `ids`.
        match_on : str, int or list of these, optional
            Exactly stored columns in which a candidate must equal the query row. A missing value equals nothing.
        before : str or int, optional
            An exactly stored column in which a candidate must be less than the query row.
        recall : float, default 1.0
            Below 1, allows a faster search that finds about this fraction of the true neighbors.

        Returns
        -------
        distances : ndarray of int64 of shape (n_queries, k)
            Sorted by distance, then by insertion order. There are fewer than `k` columns if there are fewer candidates.
        ids : ndarray of shape (n_queries, k)
            The ids of the neighbors. With `match_on` or `before`, both results are object arrays of shape
            (n_queries,) that hold one array of up to `k` values for each query.

        Raises
        ------
        InputError
            If `rows` does not match the features or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> distances, ids = ds.kneighbors({"x": 0}, k=2)
        >>> ids
        array([[0, 1]])
        """
        engine = self._engine
        plan = engine.plan(k, metric=metric, where=where, match_on=match_on, before=before, recall=recall)
        return engine.find_table_neighbors(plan, require_table(self._resolve_urls(rows)))

    def radius_neighbors(
        self,
        rows: TableLike,
        radius: float,
        *,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
    ) -> tuple[NDArray[np.object_], NDArray[np.object_]]:
        """Find every stored row within a distance of each query row.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns)
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these.
        radius : float
            The inclusive maximum distance.
        metric : {"hamming", "leaf", "ercp"}, optional
            Counts differing bits, trees with different leaves, or nodes on only one of the two paths. The default is
            stored in the file.
        where : WhereLike, optional
            Selects the candidate rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `ids`.
        match_on : str, int or list of these, optional
            Exactly stored columns in which a candidate must equal the query row. A missing value equals nothing.
        before : str or int, optional
            An exactly stored column in which a candidate must be less than the query row.

        Returns
        -------
        distances : ndarray of object of shape (n_queries,)
            One sorted array for each query.
        ids : ndarray of object of shape (n_queries,)
            The corresponding arrays of ids.

        Raises
        ------
        InputError
            If `rows` does not match the features or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> distances, ids = ds.radius_neighbors({"x": 0}, radius=400)
        >>> len(ids[0])
        8
        """
        engine = self._engine
        plan = engine.plan(metric=metric, where=where, match_on=match_on, before=before)
        chunks = engine.iter_queries(plan, require_table(self._resolve_urls(rows)))
        batches = (batch for queries in chunks for batch in engine.iter_within(plan, queries, radius))
        return engine.split_neighbors(Neighbors.concatenate(batches))

    def kneighbors_graph(
        self,
        rows: TableLike | None = None,
        k: int | None = None,
        *,
        mode: Literal["connectivity", "distance"] = "connectivity",
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
    ) -> "csr_array":
        """Build the sparse k-nearest-neighbor graph.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns), optional
            The query rows. The default is the stored rows, each of which excludes itself.
        k : int, optional
            The number of neighbors. The default is stored in the file.
        mode : {"connectivity", "distance"}, default "connectivity"
            Whether the entries are ones or distances.
        metric : {"hamming", "leaf", "ercp"}, optional
            Counts differing bits, trees with different leaves, or nodes on only one of the two paths. The default is
            stored in the file.
        where : WhereLike, optional
            Selects the candidate rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `ids`.
        match_on : str, int or list of these, optional
            Exactly stored columns in which a candidate must equal the query row. A missing value equals nothing.
        before : str or int, optional
            An exactly stored column in which a candidate must be less than the query row.
        recall : float, default 1.0
            Below 1, allows a faster search that finds about this fraction of the true neighbors.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_queries, n_rows)
            The columns are in the order of `ids`.

        Raises
        ------
        InputError
            If `rows` does not match the features or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> graph = ds.kneighbors_graph(k=2)
        >>> graph.shape, graph.nnz
        ((8, 8), 16)
        """
        validate_choice("mode", mode, ("connectivity", "distance"))
        engine = self._engine
        plan = engine.plan(k, metric=metric, where=where, match_on=match_on, before=before, recall=recall)
        batches = [
            engine.find_nearest(plan, queries) for queries in engine.iter_queries(plan, self._resolve_urls(rows))
        ]
        return results.build_graph(Neighbors.concatenate(batches), engine.row_reader.row_count, mode == "distance")

    def precedents(
        self,
        rows: TableLike,
        k: int | None = None,
        *,
        ties: Literal["first", "all"] = "first",
        with_prediction: bool = False,
        with_conditions: bool = False,
        weights: Weights | None = None,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
    ) -> "pd.DataFrame":
        """List the stored rows that determine each prediction.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns)
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these.
        k : int, optional
            The number of neighbors. The default is stored in the file.
        ties : {"first", "all"}, default "first"
            Whether to list the first `k` neighbors, or every row that voted.
        with_prediction : bool, default False
            Whether to add the column ``prediction``, or ``TARGET_prediction`` for each of several targets.
        with_conditions : bool, default False
            Whether to add the column ``shared_conditions``: a rule that the query and the neighbor both satisfy.
        weights : {"uniform", "distance"}, optional
            With "distance", a neighbor's weight is its inverse distance, and any rows at distance 0 vote alone. The
            default is stored in the file.
        metric : {"hamming", "leaf", "ercp"}, optional
            Counts differing bits, trees with different leaves, or nodes on only one of the two paths. The default is
            stored in the file.
        where : WhereLike, optional
            Selects the candidate rows: a condition on an exactly stored column such as ``"year>=2020"``, an Arrow
            expression, a list of these, or a boolean mask over `ids`.
        match_on : str, int or list of these, optional
            Exactly stored columns in which a candidate must equal the query row. A missing value equals nothing.
        before : str or int, optional
            An exactly stored column in which a candidate must be less than the query row.
        recall : float, default 1.0
            Below 1, allows a faster search that finds about this fraction of the true neighbors.

        Returns
        -------
        DataFrame
            One row per neighbor, with the columns ``row``, ``rank``, ``id``, ``distance`` and ``weight`` (its fraction
            of the vote), followed by its labels and kept columns.

        Raises
        ------
        InputError
            If `rows` does not match the features or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.precedents({"x": 0}, k=2).columns.tolist()
        ['row', 'rank', 'id', 'distance', 'weight', 'y']
        """
        from bpformat.query.precedents import find_precedents

        validate_choice("ties", ties, ("first", "all"))
        engine = self._engine
        plan = engine.plan(
            k,
            metric=metric,
            weights=weights,
            where=where,
            match_on=match_on,
            before=before,
            recall=recall,
            is_vote=True,
        )
        return find_precedents(
            engine, plan, require_table(self._resolve_urls(rows)), ties == "all", with_prediction, with_conditions
        )
