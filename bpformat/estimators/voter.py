"""The base class of `BitpathsClassifier` and `BitpathsRegressor`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import InMemoryRowSource
from bpformat.errors import InputError
from bpformat.estimators.base import LabelsLike
from bpformat.estimators.compressor import Compressor
from bpformat.query.backend import PredictionPlan, SearchPlan, VoteOptions
from bpformat.query.engine import QueryEngine
from bpformat.query.local_backend import LocalBackend
from bpformat.typing import Metric, Predictor, TableLike, Task, Weights

_CLASS_NAME_BY_TASK: dict[Task | None, str] = {
    "classification": "BitpathsClassifier",
    "regression": "BitpathsRegressor",
    None: "BitpathsEncoder",
}


class VotingEstimator(MultiOutputMixin, Compressor):
    """An estimator that keeps the training codes and labels in memory, and predicts by a nearest-neighbor vote."""

    _task: ClassVar[Task]
    k: int | None
    metric: Metric | None
    weights: Weights | None
    predictor: Predictor | None

    def fit(self, X: TableLike, y: LabelsLike) -> Self:
        """Train the forest, unless `forest` is already fitted, and store each row's code and label.

        Parameters
        ----------
        X : table-like of shape (n_rows, n_features)
            The training rows. Values may be numbers, categories, times or missing.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The labels.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter, `X` or `y` is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.BitpathsClassifier(trees=5).fit(X, y).n_features_in_
        4
        """
        return self._fit(X, y)

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict the majority class or the mean label of each query's nearest training rows.

        Rows that tie at the k-th distance share the remaining votes equally.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The predictions.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If `X` does not match the training columns.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.BitpathsClassifier(random_state=0).fit(X, y).predict(X[[0, 100]]).tolist()
        [0, 2]
        """
        queries = self._validate_queries(X)
        return np.asarray(self._engine.predict(self._plan_prediction(), queries))

    def kneighbors(
        self, X: TableLike, k: int | None = None, return_distance: bool = True
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Find the nearest training rows of each query, in order of increasing distance.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.
        k : int, optional
            The number of neighbors. The default is the estimator's `k`.
        return_distance : bool, default True
            Whether to return the distances as well as the ids.

        Returns
        -------
        distances : ndarray of shape (n_queries, k)
            The distances. They are returned only if `return_distance` is true.
        ids : ndarray of shape (n_queries, k)
            The indices of training rows or, after `load`, the file's ids.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If `X` does not match the training columns.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> distances, ids = bp.BitpathsClassifier(trees=5).fit(X, y).kneighbors(X[:2], k=3)
        >>> distances.shape, ids.shape
        ((2, 3), (2, 3))
        """
        queries = self._validate_queries(X)
        distances, ids = self._engine.find_kneighbors(self._plan_search(k), self._engine.encode(queries))
        return (distances, ids) if return_distance else ids

    @property
    def _vote_options(self) -> VoteOptions:
        """The current parameters, which need no refit. One that is None takes the fitted value."""
        return self._engine.default_options.override(self.k, self.metric, self.weights)

    def _prepare_engine(self) -> QueryEngine:
        self._engine.row_reader.threads = self._threads  # n_jobs may have changed since the fit.
        return self._engine

    def _plan_search(self, k: int | None = None) -> SearchPlan:
        k = self.k if k is None else k
        return self._prepare_engine().plan(k, metric=self.metric, weights=self.weights, is_vote=True)

    @property
    def _uses_blend(self) -> bool:
        """Whether the current parameters select the blend. Unlike a query, an estimator may also set vote options."""
        has_vote_options = (self.k, self.metric, self.weights) != (None, None, None)
        return self._engine.uses_blend(self.predictor, has_vote_options and self.predictor is None)

    def _plan_prediction(self) -> PredictionPlan:
        return self._prepare_engine().plan_prediction("blend") if self._uses_blend else self._plan_search()

    def _resolve_target_options(self, y: LabelsLike | None) -> dict[str, object]:
        return {"target": self._validate_labels(y), "task": self._task}

    def _set_fitted_state(self, metadata: DatasetMetadata, batches: Iterator[Batch]) -> None:
        self._engine = QueryEngine(LocalBackend(InMemoryRowSource(metadata, batches, threads=1)))
        self.k_, self.metric_, self.weights_ = self._engine.default_options
        self.predictor_ = "blend" if metadata.blend else "knn"
        self.n_outputs_ = len(metadata.targets)
        self.tuning_ = metadata.tuning
        self.model_ = metadata.model

    def _export_dataset(self) -> tuple[DatasetMetadata, Iterable[Batch]]:
        metadata = self._engine.metadata
        metadata = replace(metadata, blend=metadata.blend if self._uses_blend else None, **self._vote_options._asdict())
        return metadata, self._engine.row_reader.iter_batches()

    @classmethod
    def _read_parameters(cls, metadata: DatasetMetadata) -> dict[str, object]:
        if metadata.task != cls._task:
            raise InputError(
                f"{cls.__name__} needs a file with task {cls._task!r}, got {metadata.task!r}; "
                f"load it as a {_CLASS_NAME_BY_TASK[metadata.task]}."
            )
        vote_parameters = {"k": metadata.k, "metric": metadata.metric, "weights": metadata.weights}
        return super()._read_parameters(metadata) | ({"predictor": "blend"} if metadata.blend else vote_parameters)
