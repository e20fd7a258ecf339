"""Bitpaths as a scikit-learn transformer, classifier and regressor."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.estimators.base import RandomStateLike
from bpformat.estimators.encoder import ForestEncoder
from bpformat.estimators.voter import VotingEstimator
from bpformat.typing import ClassWeight, FloatArray, ForestLike, Metric, Predictor, Scoring, TableLike, Task, Weights


class BitpathsEncoder(ForestEncoder):
    """Encode each row as the bits of its paths through a forest.

    The encoder stores no training rows.

    Parameters
    ----------
    trees : int, optional
        The number of trees. The default is 50.
    depth : int, optional
        The maximum tree depth, which is the number of bits per tree. The default is 8.
    ratio : float, optional
        Sets `trees` so that ``32 * n_features / (trees * depth)`` is closest to this value.
    forest : {"random", "extra", "boosted", "clustering"} or fitted model, optional
        The training algorithm, or a fitted forest to use unchanged, as in `compress`.
    task : {"classification", "regression"}, optional
        The task, for ambiguous integer labels. By default it is inferred from `y`.
    packed : bool, default False
        If false, the output has one column per bit, as other estimators require. If true, it has eight bits per
        byte, the format that faiss and `Dataset.search` accept.
    random_state : int or RandomState, optional
        An integer produces the same forest as `compress` with that `seed`. By default, each fit differs.
    n_jobs : int, optional
        The thread count: 1 by default, and -1 for all cores. Results do not depend on it.

    Attributes
    ----------
    model_ : Model
        The forest with its schema, like `Dataset.forest`.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bp.BitpathsEncoder(trees=10, depth=4).fit_transform(X, y).shape
    (150, 40)
    """

    _output_parameters = ("packed",)

    def __init__(
        self,
        trees: int | None = None,
        depth: int | None = None,
        *,
        ratio: float | None = None,
        forest: ForestLike | None = None,
        task: Task | None = None,
        packed: bool = False,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.trees, self.depth, self.ratio, self.forest, self.task = trees, depth, ratio, forest, task
        self.packed, self.random_state, self.n_jobs = packed, random_state, n_jobs

    def transform(self, X: TableLike) -> NDArray[np.uint8]:
        """Encode rows as path bits.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.

        Returns
        -------
        ndarray of uint8
            Zeros and ones of shape ``(n_queries, trees * depth)`` or, if `packed`, bytes of shape
            ``(n_queries, ceil(trees * depth / 8))``.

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
        >>> bp.BitpathsEncoder(trees=10, depth=4, packed=True).fit(X, y).transform(X[:2]).shape
        (2, 5)
        """
        codes = self._encode(X)
        return codes if self.packed else np.unpackbits(codes, axis=1, count=self.model_.forest.code_bits)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the names of the output columns.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input columns. They must equal `feature_names_in_` if that is defined.

        Returns
        -------
        ndarray of str objects
            ``tree0_bit0``, ``tree0_bit1``, ... or, if `packed`, ``byte0``, ``byte1``, ...

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If `input_features` does not match the training columns.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.BitpathsEncoder(trees=2, depth=2).fit(X, y).get_feature_names_out().tolist()
        ['tree0_bit0', 'tree0_bit1', 'tree1_bit0', 'tree1_bit1']
        """
        self._validate_input_features(input_features)
        forest = self.model_.forest
        if self.packed:
            return np.array([f"byte{byte}" for byte in range(forest.code_bytes)], object)
        return np.array([f"tree{tree}_bit{bit}" for tree, bit in np.ndindex(forest.tree_count, forest.depth)], object)

    def _set_fitted_state(self, metadata: DatasetMetadata, batches: Iterator[Batch]) -> None:
        self.model_ = metadata.model


class BitpathsClassifier(ClassifierMixin, VotingEstimator):
    """Classify by a vote of the training rows with the nearest codes.

    Of the training rows, it stores only the codes and labels.

    Parameters
    ----------
    trees : int, optional
        The number of trees. The default is 50.
    depth : int, optional
        The maximum tree depth, which is the number of bits per tree. The default is 8.
    ratio : float, optional
        Sets `trees` so that ``32 * n_features / (trees * depth)`` is closest to this value.
    forest : {"random", "extra", "boosted", "clustering"} or fitted model, optional
        The training algorithm, or a fitted forest to use unchanged, as in `compress`.
    k : int, optional
        The number of neighbors: 10, unless tuned. Changing `k`, `metric` or `weights` needs no refit.
    metric : {"hamming", "leaf", "ercp"}, optional
        The distance between codes: "hamming", unless tuned.
    weights : {"uniform", "distance"}, optional
        The weighting of the neighbors: "uniform", unless tuned.
    predictor : {"knn", "blend"}, optional
        "knn", unless tuned, as in `compress`. The blend is not used while `k`, `metric` or `weights` is set, unless
        this is "blend".
    class_weight : "balanced" or dict, optional
        The weight of each class in training and in votes, for a single output.
    tune : bool, default False
        Whether to select the omitted parameters on held-out rows.
    tolerance : float, optional
        Tune, and use the fewest bits whose score is within this margin of the best.
    scoring : str or callable, optional
        The scikit-learn scorer that tuning maximizes, as in `compress`.
    random_state : int or RandomState, optional
        An integer produces the same forest as `compress` with that `seed`. By default, each fit differs.
    n_jobs : int, optional
        The thread count: 1 by default, and -1 for all cores. Results do not depend on it.

    Attributes
    ----------
    model_ : Model
        The forest with its schema, like `Dataset.forest`.
    classes_ : ndarray of shape (n_classes,) or list of ndarray
        The sorted classes; a list for multiple outputs.
    k_ : int
        The given or tuned `k` at the time of the fit.
    metric_ : str
        The given or tuned `metric` at the time of the fit.
    weights_ : str
        The given or tuned `weights` at the time of the fit.
    predictor_ : str
        The given or tuned `predictor` at the time of the fit.
    n_outputs_ : int
        The number of targets.
    tuning_ : dict
        The tuning report. It is empty without tuning.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = bp.BitpathsClassifier(random_state=0).fit(X[::2], y[::2])
    >>> classifier.score(X[1::2], y[1::2]) > 0.9
    True
    """

    _task = "classification"

    def __init__(
        self,
        trees: int | None = None,
        depth: int | None = None,
        *,
        ratio: float | None = None,
        forest: ForestLike | None = None,
        k: int | None = None,
        metric: Metric | None = None,
        weights: Weights | None = None,
        predictor: Predictor | None = None,
        class_weight: ClassWeight | None = None,
        tune: bool = False,
        tolerance: float | None = None,
        scoring: Scoring | None = None,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.trees, self.depth, self.ratio, self.forest = trees, depth, ratio, forest
        self.k, self.metric, self.weights, self.class_weight = k, metric, weights, class_weight
        self.predictor, self.tune, self.tolerance, self.scoring = predictor, tune, tolerance, scoring
        self.random_state, self.n_jobs = random_state, n_jobs

    def predict_proba(self, X: TableLike) -> FloatArray | list[FloatArray]:
        """Return each class's fraction of the vote, or its probability under the blend.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.

        Returns
        -------
        ndarray of shape (n_queries, n_classes) or list of ndarray
            The probabilities, in the order of `classes_`; a list for multiple outputs.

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
        >>> bp.BitpathsClassifier(random_state=0).fit(X, y).predict_proba(X[:1]).round(2)
        array([[1., 0., 0.]])
        """
        queries = self._validate_queries(X)
        return self._engine.predict_proba(self._plan_prediction(), queries)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _set_fitted_state(self, metadata: DatasetMetadata, batches: Iterator[Batch]) -> None:
        super()._set_fitted_state(metadata, batches)
        classes = self._engine.classes
        self.classes_ = list(map(np.asarray, classes)) if isinstance(classes, list) else np.asarray(classes)

    @classmethod
    def _read_parameters(cls, metadata: DatasetMetadata) -> dict[str, object]:
        stored = metadata.class_weight
        class_weight = dict(map(tuple, stored)) if isinstance(stored, list) else stored
        return super()._read_parameters(metadata) | {"class_weight": class_weight}


class BitpathsRegressor(RegressorMixin, VotingEstimator):
    """Predict the mean label of the training rows with the nearest codes.

    Of the training rows, it stores only the codes and labels.

    Parameters
    ----------
    trees : int, optional
        The number of trees. The default is 50.
    depth : int, optional
        The maximum tree depth, which is the number of bits per tree. The default is 8.
    ratio : float, optional
        Sets `trees` so that ``32 * n_features / (trees * depth)`` is closest to this value.
    forest : {"random", "extra", "boosted", "clustering"} or fitted model, optional
        The training algorithm, or a fitted forest to use unchanged, as in `compress`.
    k : int, optional
        The number of neighbors: 10, unless tuned. Changing `k`, `metric` or `weights` needs no refit.
    metric : {"hamming", "leaf", "ercp"}, optional
        The distance between codes: "hamming", unless tuned.
    weights : {"uniform", "distance"}, optional
        The weighting of the neighbors: "uniform", unless tuned.
    predictor : {"knn", "blend"}, optional
        "knn", unless tuned, as in `compress`. The blend is not used while `k`, `metric` or `weights` is set, unless
        this is "blend".
    tune : bool, default False
        Whether to select the omitted parameters on held-out rows.
    tolerance : float, optional
        Tune, and use the fewest bits whose score is within this margin of the best.
    scoring : str or callable, optional
        The scikit-learn scorer that tuning maximizes, as in `compress`.
    random_state : int or RandomState, optional
        An integer produces the same forest as `compress` with that `seed`. By default, each fit differs.
    n_jobs : int, optional
        The thread count: 1 by default, and -1 for all cores. Results do not depend on it.

    Attributes
    ----------
    model_ : Model
        The forest with its schema, like `Dataset.forest`.
    k_ : int
        The given or tuned `k` at the time of the fit.
    metric_ : str
        The given or tuned `metric` at the time of the fit.
    weights_ : str
        The given or tuned `weights` at the time of the fit.
    predictor_ : str
        The given or tuned `predictor` at the time of the fit.
    n_outputs_ : int
        The number of targets.
    tuning_ : dict
        The tuning report. It is empty without tuning.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> bp.BitpathsRegressor(trees=10).fit(X, y).predict(X[:3]).shape
    (3,)
    """

    _task = "regression"

    def __init__(
        self,
        trees: int | None = None,
        depth: int | None = None,
        *,
        ratio: float | None = None,
        forest: ForestLike | None = None,
        k: int | None = None,
        metric: Metric | None = None,
        weights: Weights | None = None,
        predictor: Predictor | None = None,
        tune: bool = False,
        tolerance: float | None = None,
        scoring: Scoring | None = None,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.trees, self.depth, self.ratio, self.forest = trees, depth, ratio, forest
        self.k, self.metric, self.weights = k, metric, weights
        self.predictor, self.tune, self.tolerance, self.scoring = predictor, tune, tolerance, scoring
        self.random_state, self.n_jobs = random_state, n_jobs

    def predict_quantiles(
        self, X: TableLike, quantiles: float | Sequence[float] = (0.05, 0.5, 0.95)
    ) -> FloatArray | list[FloatArray]:
        """Return quantiles of the labels of each query's nearest training rows.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.
        quantiles : float or sequence of float, default (0.05, 0.5, 0.95)
            The quantile levels, from 0 to 1.

        Returns
        -------
        ndarray of shape (n_queries, n_quantiles) or list of ndarray
            The quantiles; a list for multiple outputs. A scalar level gives the shape ``(n_queries,)``.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If `X` does not match the training columns, or a level is out of range.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> bp.BitpathsRegressor(trees=10).fit(X, y).predict_quantiles(X[:3], [0.1, 0.9]).shape
        (3, 2)
        """
        queries = self._validate_queries(X)
        return self._engine.predict_quantiles(self._plan_search(), queries, quantiles)
