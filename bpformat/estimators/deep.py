"""A deep forest (layers of random forests) as a scikit-learn classifier."""

from collections.abc import Callable
from numbers import Integral
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from bpformat import container
from bpformat._utils.storage import resolve_url
from bpformat._utils.validation import validate_integer
from bpformat.core.model import Model
from bpformat.errors import InputError, parse_as
from bpformat.estimators.base import LabelsLike, RandomStateLike, TableEstimator
from bpformat.estimators.deep_options import (
    LayersLike,
    PriorsLike,
    validate_layers,
    validate_priors,
    validate_tolerance,
)
from bpformat.forest.cascade import FittedLayer, LayerCandidates, TrainingContext, fit_cascade, fit_leaf_index_layers
from bpformat.forest.layers import apply_layers, predict_proba, split_rows
from bpformat.forest.training import MAX_ROWS, validate_training_options
from bpformat.layouts.classifier import StoredClassifier, read_classifier, write_classifier
from bpformat.query.label_encoder import Classes
from bpformat.tables.alignment import check_index_order
from bpformat.tables.field import Field
from bpformat.tables.inference.profile import profile_table
from bpformat.tables.schema import Schema
from bpformat.tables.table import Table
from bpformat.training.labels import EncodedLabels
from bpformat.typing import FloatArray, Record, StorageOptions, StrPath, TableLike

_SAVED_PARAMETERS = ("layers", "trees", "depth", "priors", "one_hot", "tolerance", "random_state")


class DeepForestClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, TableEstimator):
    """Classify with layers of random forests, each fitted on the output of the previous layer.

    A fitted instance is a valid ``forest=`` for `compress`. The codes are then the paths through its last layer.

    Parameters
    ----------
    layers : "auto" or list of (trees, depth), default "auto"
        A list selects the method of "The investigation of deep data representations based on decision tree ensembles
        for classification problems": a layer receives only the leaf indices of the previous one, and the last layer
        classifies. If a layer's tree count or depth is a list of candidates, it uses the smallest size whose
        out-of-bag accuracy is within `tolerance` of the best.

        With "auto", a layer receives the input features and the out-of-bag class probabilities of the previous one,
        and all layers vote. Layers are added while they improve the accuracy on a held-out fifth of the rows, and
        are then refitted on all rows.
    trees : int, default 500
        The number of trees per layer, with ``layers="auto"``.
    depth : int, default 32
        The maximum tree depth, with ``layers="auto"``.
    priors : "uniform", dict or list, optional
        Each class's fraction of the total weight, in training and in accuracies: a dict by class, or a list in the
        order of `classes_`. By default, all rows have equal weight.
    one_hot : bool, default False
        Whether leaves are one-hot columns rather than ordered indices, for the next layer and in `transform`.
    tolerance : float, default 0.005
        The accuracy margin for choosing among the candidates in `layers`.
    warm_start : bool, default False
        Whether `fit`, called again on the same rows, reuses the fitted layers and adds the rest of `layers`.
    random_state : int or RandomState, optional
        The seed. By default, each fit differs.
    n_jobs : int, optional
        The thread count: 1 by default, and -1 for all cores. Results do not depend on it.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    priors_ : ndarray of shape (n_classes,)
        Each class's fraction of the total weight.
    layers_ : list of (int, int)
        The tree count and depth of each layer.
    oob_scores_ : ndarray of shape (n_layers,)
        The out-of-bag accuracy of each layer. It is optimistic after the first layer, because the features of later
        layers depend on the labels.
    held_out_scores_ : ndarray
        With ``layers="auto"``, the held-out accuracy after each layer that was tried; otherwise empty.
    model_ : Model
        The schema and the layers.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = bp.DeepForestClassifier([(20, 4), (10, 3)], random_state=0).fit(X[::2], y[::2])
    >>> classifier.score(X[1::2], y[1::2]) > 0.8
    True
    """

    def __init__(
        self,
        layers: LayersLike = "auto",
        *,
        trees: int = 500,
        depth: int = 32,
        priors: PriorsLike = None,
        one_hot: bool = False,
        tolerance: float = 0.005,
        warm_start: bool = False,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.layers = layers
        self.trees = trees
        self.depth = depth
        self.priors = priors
        self.one_hot = one_hot
        self.tolerance = tolerance
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: TableLike, y: LabelsLike) -> Self:
        """Fit the layers on every row of a table.

        Parameters
        ----------
        X : table-like of shape (n_rows, n_features)
            The training rows. Values may be numbers, categories, times or missing.
        y : array-like of shape (n_rows,)
            The class labels.

        Returns
        -------
        self
            The fitted classifier.

        Raises
        ------
        ValueError
            If a parameter, `X` or `y` is invalid, or if `warm_start` is set and `layers` does not extend `layers_`.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.DeepForestClassifier([(20, 4), (10, 3)]).fit(X, y).layers_
        [(20, 4), (10, 3)]
        """
        candidates, seed = validate_layers(self.layers), self._draw_seed()
        validate_training_options("random", self.trees, self.depth, seed, {})
        validate_tolerance(self.tolerance)
        reused_layers = self._get_warm_start_layers(candidates)
        previous_model = self.model_ if reused_layers else None
        self._discard_model()

        with self._open_training_table(X) as table:
            schema, feature_matrix, target, labels = self._read_training_data(table, y, previous_model, seed)
        class_indices, [classes] = labels.values[:, 0], labels.classes
        class_counts = np.bincount(class_indices)
        priors = validate_priors(self.priors, _classes_to_numpy(target, classes), class_counts)
        row_weights = np.ones(len(labels)) if self.priors is None else (priors / class_counts)[class_indices]
        context = TrainingContext(class_indices, len(classes), row_weights, seed, self._threads)

        if candidates is None:
            fitted_layers, held_out_scores = fit_cascade(feature_matrix, context, self.trees, self.depth)
        else:
            fitted_layers = fit_leaf_index_layers(
                feature_matrix, context, candidates[len(reused_layers) :], self.tolerance, self.one_hot, reused_layers
            )
            held_out_scores = []

        *lower_layers, top_layer = (fitted.layer for fitted in fitted_layers)
        model = Model(schema, top_layer.forest, "random", tuple(lower_layers)).prune_schema()
        training_record = {
            "parameters": self._serialize_parameters(candidates, priors),
            "priors": priors.tolist(),
            "out_of_bag": [fitted.accuracy for fitted in fitted_layers],
            "held_out": held_out_scores,
        }
        top_layer = top_layer.replace_forest(model.forest)
        self._set_fitted_state(StoredClassifier(model, top_layer, target, classes, training_record))
        return self

    def predict_proba(self, X: TableLike) -> FloatArray:
        """Return the probability of each class.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            The probabilities, in the order of `classes_`.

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
        >>> bp.DeepForestClassifier([(20, 4), (10, 3)]).fit(X, y).predict_proba(X[:2]).shape
        (2, 3)
        """
        return self._map_chunks(X, self._compute_probabilities)

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict the most probable class, or the first in `classes_` if several tie.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.

        Returns
        -------
        ndarray of shape (n_queries,)
            The predicted classes.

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
        >>> bp.DeepForestClassifier([(20, 4), (10, 3)], random_state=0).fit(X, y).predict(X[[0, 100]]).tolist()
        [0, 2]
        """
        class_indices = self._map_chunks(X, lambda matrix: self._compute_probabilities(matrix).argmax(axis=1))
        return self.classes_[class_indices]

    def transform(self, X: TableLike, layer: int = -1) -> NDArray[np.int32] | csr_array:
        """Return the leaf that each row reaches in each tree of a layer.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.
        layer : int, default -1
            The index of the layer. A negative index counts from the last.

        Returns
        -------
        ndarray of shape (n_queries, n_trees) or csr_array of shape (n_queries, n_leaves)
            The int32 leaf indices, numbered from the left in each tree or, with `one_hot`, one column per leaf.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If `X` does not match the training columns, or `layer` is out of range.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.DeepForestClassifier([(20, 4), (10, 3)]).fit(X, y).transform(X, layer=0).shape
        (150, 20)
        """
        check_is_fitted(self)
        layers, threads = self._stored.layers, self._threads
        validate_integer("layer", layer, -len(layers), len(layers) - 1)
        lower_layers, output_layer = layers[:layer], layers[layer]
        leaves = self._map_chunks(
            X, lambda matrix: output_layer.find_leaves(apply_layers(lower_layers, matrix, threads), threads)
        )
        if self.one_hot:
            return _build_one_hot(leaves, output_layer.leaf_offsets[-1])
        return output_layer.to_tree_leaf_indices(leaves)

    def save(self, path: StrPath, *, overwrite: bool = False, storage_options: StorageOptions | None = None) -> None:
        """Write the layers and their leaf values to a file, for `load`.

        Parameters
        ----------
        path : str or path-like
            The output file.
        overwrite : bool, default False
            Whether to replace an existing file.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        FileExistsError
            If `path` exists and `overwrite` is false.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.DeepForestClassifier([(20, 4), (10, 3)]).fit(X, y).save("deep.bitpaths", overwrite=True)
        """
        path = resolve_url(path, storage_options)
        check_is_fitted(self)
        write_classifier(path, self._stored, overwrite=overwrite)

    @classmethod
    def load(cls, path: StrPath, *, n_jobs: int | None = None, storage_options: StorageOptions | None = None) -> Self:
        """Load a fitted classifier from a file written by `save`.

        The file is read into memory, so it can be modified or deleted afterwards.

        Parameters
        ----------
        path : str or path-like
            The classifier file.
        n_jobs : int, optional
            The thread count: 1 by default, and -1 for all cores.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.

        Returns
        -------
        DeepForestClassifier
            The fitted classifier.

        Raises
        ------
        InputError
            If the file is not a saved classifier.
        CorruptFileError
            If the file is corrupt.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.DeepForestClassifier([(20, 4), (10, 3)]).fit(X, y).save("deep.bitpaths", overwrite=True)
        >>> bp.DeepForestClassifier.load("deep.bitpaths").layers_
        [(20, 4), (10, 3)]
        """
        path = resolve_url(path, storage_options)
        with container.Snapshot(path, threads=cls(n_jobs=n_jobs)._threads) as snapshot:
            if snapshot.manifest.get("layout") != "classifier":
                raise InputError(f"{path} is not a saved classifier; use bpformat.open.", path=path)
            stored = read_classifier(snapshot)
        with parse_as("training record"):
            parameters = {name: stored.training["parameters"][name] for name in _SAVED_PARAMETERS}
            estimator = cls(**parameters, n_jobs=n_jobs)
            estimator._set_fitted_state(stored)
        estimator._restore_feature_names(stored.model.schema)
        return estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    @property
    def _n_features_out(self) -> int:
        return int(self._stored.top_layer.leaf_offsets[-1]) if self.one_hot else self.model_.trees

    def _get_warm_start_layers(self, candidates: list[LayerCandidates] | None) -> list[FittedLayer]:
        """Return the fitted layers that this fit reuses."""
        if not (self.warm_start and hasattr(self, "model_")):
            return []
        candidates = candidates or []
        pairs = zip(self.layers_, candidates, strict=False)
        is_prefix = all(trees in sizes.trees and depth in sizes.depths for (trees, depth), sizes in pairs)
        was_auto = self._stored.top_layer.passthrough_count > 0
        if not is_prefix or len(candidates) <= len(self.layers_) or was_auto:
            raise InputError(
                f"warm_start only adds layers to an explicit list, and the fitted layers are {self.layers_}; "
                "pass a longer list that starts with them, or set warm_start=False."
            )
        return list(map(FittedLayer, self._stored.layers, self.oob_scores_.tolist(), strict=True))

    def _read_training_data(
        self, table: Table, y: LabelsLike, previous_model: Model | None, seed: int
    ) -> tuple[Schema, np.ndarray, Field, EncodedLabels]:
        """Return the schema, feature matrix, target field and labels of all rows, not only of the profile's sample."""
        check_index_order("y", y, table.index)
        target = self._validate_labels(y)
        with profile_table(
            table,
            target=target if target.ndim == 1 else column_or_1d(target, warn=True),
            task="classification",
            schema=previous_model.schema if previous_model else None,
            sample_rows=MAX_ROWS,
            seed=seed,
            threads=self._threads,
        ) as profile:
            chunks = list(profile.iter_chunks(profile.schema, previous_model.used_features if previous_model else None))
        labels = EncodedLabels.from_columns([pa.concat_arrays([chunk.labels[0] for chunk in chunks])], profile.task)
        return profile.schema, np.concatenate([chunk.feature_matrix for chunk in chunks]), profile.targets[0], labels

    def _serialize_parameters(self, candidates: list[LayerCandidates] | None, priors: np.ndarray) -> Record:
        """Convert the parameters to values that a file can store."""
        record = {name: getattr(self, name) for name in _SAVED_PARAMETERS}
        if candidates:
            record["layers"] = [[sizes if len(sizes) > 1 else sizes[0] for sizes in layer] for layer in candidates]
        else:
            record["layers"] = "auto"
        record["priors"] = self.priors if isinstance(self.priors, str | None) else priors.tolist()
        record["random_state"] = self.random_state if isinstance(self.random_state, Integral) else None
        return record

    def _set_fitted_state(self, stored: StoredClassifier) -> None:
        self._stored = stored
        self.classes_ = _classes_to_numpy(stored.target, stored.classes)
        self.layers_ = [(layer.forest.tree_count, layer.forest.depth) for layer in stored.layers]
        self.priors_ = np.array(stored.training["priors"], float)
        self.oob_scores_ = np.array(stored.training["out_of_bag"], float)
        self.held_out_scores_ = np.array(stored.training["held_out"], float)
        self.model_ = stored.model

    def _compute_probabilities(self, feature_matrix: np.ndarray) -> np.ndarray:
        return predict_proba(self._stored.layers, feature_matrix, self._threads)

    def _map_chunks(self, X: TableLike, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `function` to bounded chunks of the feature matrix of `X`, and concatenate the results."""
        queries = self._validate_queries(X)
        schema = self.model_.schema
        matrices = schema.iter_matrices(queries, self.model_.used_features)
        results = [function(chunk) for matrix in matrices for chunk in split_rows(self._stored.layers, matrix)]
        return np.concatenate(results) if results else function(np.zeros((0, len(schema.features))))


def _classes_to_numpy(target: Field, classes: Classes) -> np.ndarray:
    return np.asarray(target.to_numpy(target.from_record_values(classes)))


def _build_one_hot(column_indices: np.ndarray, column_count: int) -> csr_array:
    """Return a matrix with a one at `[row, column]` for each column in `column_indices[row]`."""
    row_count, ones_per_row = column_indices.shape
    # scikit-learn's trees accept only 32-bit sparse indices.
    index_dtype = np.int32 if column_indices.size <= np.iinfo(np.int32).max else np.int64
    row_offsets = np.arange(row_count + 1, dtype=index_dtype) * ones_per_row
    ones = np.ones(column_indices.size, np.float32)
    return csr_array((ones, column_indices.ravel(), row_offsets), (row_count, column_count))
