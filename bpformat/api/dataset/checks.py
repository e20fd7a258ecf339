"""The methods of `Dataset` that check data."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bpformat.api.dataset.base import DatasetBase
from bpformat.typing import TableLike

if TYPE_CHECKING:
    import pandas as pd


class ChecksMixin(DatasetBase):
    def measure_drift(self, rows: TableLike) -> "pd.DataFrame":
        """Compare the distribution of each feature in `rows` with that in the table that was compressed.

        A feature without column statistics is compared with the stored rows instead.

        Parameters
        ----------
        rows : TableLike of shape (n_rows, n_columns)
            A DataFrame, an array, a file path, or an iterable of these. It is read in chunks.

        Returns
        -------
        DataFrame of shape (n_features, 5)
            Indexed by column. ``distance``, from 0 to 1, is the Kolmogorov-Smirnov distance, or the total variation
            distance for categories. ``missing_rate`` and ``stored_missing_rate`` are fractions of missing values.
            ``out_of_range_rate`` is the fraction of values beyond the stored quantiles, or of unknown categories.
            ``drifted`` is whether the distance exceeds its sampling error by more than 0.05. A number that the file
            cannot provide is NaN.

        Raises
        ------
        InputError
            If `rows` is empty or invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"x": [0.5, 1.5] * 100, "y": ["a", "b"] * 100}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", overwrite=True)
        >>> ds.measure_drift({"x": [1.5, 9.5] * 100})[["out_of_range_rate", "drifted"]].to_dict("index")
        {'x': {'out_of_range_rate': 0.5, 'drifted': True}}
        """
        from bpformat.query.checks.drift import measure_drift

        return measure_drift(self._engine.row_reader, self._resolve_urls(rows))

    def score_outliers(self, rows: TableLike | None = None) -> NDArray[np.float64]:
        """Score how unusual rows are, by their distance to the nearest stored rows and by their extreme values.

        Parameters
        ----------
        rows : TableLike of shape (n_queries, n_columns), optional
            A DataFrame, an array, a file path, a dict for one row, or an iterable of these. The default is the stored
            rows, in the order of `ids`. Their extreme values count only in columns that are stored exactly.

        Returns
        -------
        ndarray of float64 of shape (n_queries,)
            The fraction of stored rows that are less unusual, from 0 to 1. For new rows it is an estimate, which
            approaches 1 as a value moves further out of range.

        Raises
        ------
        InputError
            If `rows` is invalid, or there are fewer than 2 stored rows to compare it with.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"age": [30, 40, 50, 60] * 50, "y": list("aabb") * 50}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", overwrite=True)
        >>> ds.score_outliers({"age": [40, 999]}).round(2)
        array([0., 1.])
        """
        from bpformat.query.checks.outliers import score_new_rows, score_stored_rows

        return (
            score_stored_rows(self._engine) if rows is None else score_new_rows(self._engine, self._resolve_urls(rows))
        )

    def find_label_errors(self) -> "pd.DataFrame":
        """Rank the stored rows by how strongly their label disagrees with a cross-validated model.

        The model is gradient boosting on the decoded features. A deep forest, or a file with more than 64 classes or
        targets, uses leave-one-out votes instead. Rows without a label are omitted.

        Returns
        -------
        DataFrame of shape (n_rows * n_targets, 4 or 5)
            The columns ``id``, ``label``, ``predicted`` and ``score``, most suspect first. With several targets, a
            ``target`` column follows. The score is from 0 to 1: one minus the probability of the label, or in
            regression ``error / (error + mean error)`` for the absolute error.

        Raises
        ------
        InputError
            If the file has no target, or fewer than 10 rows have a label.

        Examples
        --------
        >>> import bpformat as bp
        >>> labels = ["a"] * 100 + ["b"] * 100
        >>> labels[7] = "b"
        >>> table = {"x": [0.5] * 100 + [1.5] * 100, "y": labels}
        >>> ds = bp.compress(table, "example.bitpaths", target="y", overwrite=True)
        >>> ds.find_label_errors().loc[0, ["id", "label", "predicted"]].to_dict()
        {'id': 7, 'label': 'b', 'predicted': 'a'}
        """
        from bpformat.query.checks.label_errors import find_label_errors

        return find_label_errors(self._engine)
