"""The methods of `Dataset` that predict."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bpformat.api.dataset.base import DatasetBase
from bpformat.typing import (
    ColumnName,
    ColumnNames,
    Metric,
    Predictor,
    TableLike,
    ValueArray,
    Weights,
    WhereLike,
)


class PredictionMixin(DatasetBase):
    def predict(
        self,
        rows: TableLike | None = None,
        k: int | None = None,
        *,
        predictor: Predictor | None = None,
        weights: Weights | None = None,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
    ) -> ValueArray:
        """Predict by the vote or mean of the nearest stored rows, or by their blend with the leaf scores.

        Rows that tie at the k-th distance divide the remaining votes equally.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns), optional
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these. The default is the stored
            rows, none of which votes for itself (leave-one-out).
        k : int, optional
            The number of neighbors. The default is stored in the file.
        predictor : {"knn", "blend"}, optional
            The default is stored in the file. It is "knn" without `rows`, or with `k`, `weights`, `metric` or a
            filter.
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
        ndarray of shape (n_queries,) or (n_queries, n_targets)
            The predicted labels. A label is missing if no stored row may vote for that query.

        Raises
        ------
        InputError
            If the file has no labels, no row can vote, or `rows` or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.predict({"x": [1, 6]}, k=3)
        array(['a', 'b'], dtype=object)
        """
        engine = self._engine
        plan = engine.plan_prediction(predictor, k, metric, weights, where, match_on, before, recall, rows is None)
        return engine.predict(plan, self._resolve_urls(rows))

    def predict_proba(
        self,
        rows: TableLike | None = None,
        k: int | None = None,
        *,
        predictor: Predictor | None = None,
        weights: Weights | None = None,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
    ) -> NDArray[np.float64] | list[NDArray[np.float64]]:
        """Compute each class's fraction of the vote, or its probability under the blend.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns), optional
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these. The default is the stored
            rows, none of which votes for itself (leave-one-out).
        k : int, optional
            The number of neighbors. The default is stored in the file.
        predictor : {"knn", "blend"}, optional
            The default is stored in the file. It is "knn" without `rows`, or with `k`, `weights`, `metric` or a
            filter.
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
        ndarray of float64 of shape (n_queries, n_classes), or list of these
            The columns are in the order of `classes`, and NaN without a voter. The list is for several targets.

        Raises
        ------
        InputError
            If the task is not classification, no row can vote, or `rows` or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> ds = bp.compress({"x": range(8), "y": list("aaaabbbb")}, "example.bitpaths", target="y", overwrite=True)
        >>> ds.predict_proba({"x": 1}, k=3)
        array([[1., 0.]])
        """
        engine = self._engine
        plan = engine.plan_prediction(predictor, k, metric, weights, where, match_on, before, recall, rows is None)
        return engine.predict_proba(plan, self._resolve_urls(rows))

    def predict_quantiles(
        self,
        rows: TableLike,
        quantiles: float | Sequence[float] = (0.05, 0.5, 0.95),
        k: int | None = None,
        *,
        weights: Weights | None = None,
        metric: Metric | None = None,
        where: WhereLike | None = None,
        match_on: ColumnNames | None = None,
        before: ColumnName | None = None,
        recall: float = 1.0,
    ) -> NDArray[np.float64] | list[NDArray[np.float64]]:
        """Compute weighted quantiles of the labels of the nearest stored rows.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns)
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these.
        quantiles : float or sequence of float, default (0.05, 0.5, 0.95)
            The levels, from 0 to 1.
        k : int, optional
            The number of neighbors. The default is stored in the file.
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
        ndarray of float64 of shape (n_queries, n_quantiles), or list of these
            The shape is (n_queries,) for a scalar level. The list is for several targets.

        Raises
        ------
        InputError
            If the task is not regression, no row can vote, or `rows` or an option is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"x": range(8), "y": [0.5] * 4 + [9.5] * 4}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", overwrite=True)
        >>> ds.predict_quantiles({"x": 1}, [0.1, 0.9], k=8)
        array([[0.5, 9.5]])
        """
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
        return engine.predict_quantiles(plan, self._resolve_urls(rows), quantiles)
