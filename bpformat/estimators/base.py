"""Conversion of scikit-learn's `X`, `y`, `random_state` and `n_jobs` to tables, labels, seeds and thread counts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from typing import cast

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from bpformat.core.model import Model
from bpformat.errors import InputError
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.tables.schema import Schema
from bpformat.tables.table import Table
from bpformat.typing import ColumnLike, ColumnName, TableLike

type RandomStateLike = int | np.random.RandomState | None
"""A seed, a generator from which to draw one, or None for NumPy's global generator."""

type LabelsLike = ColumnLike | pd.DataFrame
"""One label per row, or one row of labels per row."""


class TableEstimator(BaseEstimator):
    """An estimator that accepts any table. Arrays are validated by scikit-learn; named columns match by name."""

    random_state: RandomStateLike
    n_jobs: int | None
    model_: Model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    @property
    def _threads(self) -> int:
        return effective_n_jobs(self.n_jobs)

    def _discard_model(self) -> None:
        """Mark the estimator unfitted, so that a failed fit cannot pair the old model with the new columns."""
        self.__dict__.pop("model_", None)

    def _draw_seed(self) -> int:
        """Return a seed. An integer `random_state` is used as is, so that the forest equals that of `compress`."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))

    @contextmanager
    def _open_training_table(self, X: TableLike) -> Iterator[Table]:
        """Yield `X` as a table, and set `n_features_in_` and `feature_names_in_`."""
        with open_resolved_table(self._validate_array(X, reset=True) if _is_array(X) else X) as table:
            self._set_feature_names(table.data_names)
            yield table

    def _validate_labels(self, y: LabelsLike | None) -> np.ndarray | pd.Series | pd.DataFrame:
        """Convert `y` for ``target=``. A pandas object is returned as is, so that a file keeps its names and types."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if np.ma.is_masked(y):
            raise InputError("y has masked labels; fill them in or remove those rows.")
        labels = np.asarray(cast("csr_array", y).toarray() if issparse(y) else y)
        if labels.ndim not in (1, 2):
            raise InputError(f"y must be a 1-D or 2-D array with the labels of each row of X, got {y!r:.40}.")
        # Text labels are validated during profiling, where the error names the row of a missing one.
        numeric_labels = pd.DataFrame(labels).infer_objects().select_dtypes("number")
        if numeric_labels.size:
            validated = check_array(numeric_labels, dtype=None, input_name="y", estimator=self)
            if is_classifier(self):
                check_classification_targets(validated)
        return cast("pd.Series | pd.DataFrame", y) if hasattr(y, "iloc") else labels

    def _validate_queries(self, X: TableLike) -> TableLike:
        """Check that the estimator is fitted, and that an array has the training columns."""
        # scikit-learn's checks take longer than the prediction of one row, so they run only if they could fail or warn.
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        is_valid_matrix = (
            type(X) is np.ndarray
            and X.size
            and X.shape[1:] == (self.n_features_in_,)
            and X.dtype.kind in "biuf"
            and not hasattr(self, "feature_names_in_")
        )
        return X if is_valid_matrix or not _is_array(X) else self._validate_array(X, reset=False)

    def _restore_feature_names(self, schema: Schema) -> None:
        """Set the feature names of a loaded estimator. A file does not store the names of excluded columns."""
        if all(isinstance(name, str) for name in schema.names):
            self._set_feature_names(schema.names)
        else:
            self._set_feature_names(range(len(schema.features) + len(schema.other_positions)))

    def _set_feature_names(self, names: Sequence[ColumnName]) -> None:
        self.n_features_in_ = len(names)
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        else:
            self.__dict__.pop("feature_names_in_", None)

    def _validate_array(self, X: TableLike, reset: bool) -> TableLike:
        if isinstance(X, list | tuple):
            array = np.asarray(X)
            # A string dtype would convert the numbers in a mixed list to text.
            X = np.asarray(X, object) if array.dtype.kind in "SU" else array
        validated = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=None, ensure_all_finite=False)
        return X if np.ma.isMaskedArray(X) else validated


def _is_array(X: object) -> bool:
    """Return whether `X` has no column names."""
    if isinstance(X, list | tuple):
        return not (X and (isinstance(X[0], Mapping | PathLike | str | Table) or hasattr(X[0], "columns")))
    if isinstance(X, np.ndarray):
        return X.dtype.names is None
    return issparse(X) or (hasattr(X, "__array__") and not hasattr(X, "columns"))
