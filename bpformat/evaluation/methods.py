"""The methods that `evaluate` compares.

Each fits on a fold's training rows and returns a `Predictor`, so that fitting and prediction are timed separately.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator, clone

from bpformat._utils.parallel import resolve_thread_count
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.row_source import InMemoryRowSource
from bpformat.evaluation.folds import Fold
from bpformat.query.decoding import decode_features
from bpformat.tables.schema import FeatureIndices, Schema
from bpformat.training.config import TrainingConfig
from bpformat.training.labels import EncodedLabels
from bpformat.training.pipeline import fit_and_encode, open_profile
from bpformat.training.sampling import TrainingSample
from bpformat.training.tuning.voting import NeighborVoter
from bpformat.typing import Codes

type Predictor = Callable[[], tuple[EncodedLabels, np.ndarray]]
"""Returns the labels of the tested rows, and their predictions in the form that `Scorer` accepts."""

_MAX_KNN_PAIRS = 1 << 28
_MIN_KNN_TEST_ROWS = 2000
_MAX_ONE_HOT_CATEGORIES = 64
_MAX_BOOSTING_CATEGORIES = 255
_MAX_MAGNITUDE = float(np.finfo(np.float32).max) / 4


def fit_baseline(fold: Fold, threads: int | None) -> Predictor:
    """Fit a constant: the class frequencies, or the mean label."""
    labels = fold.training_labels
    if labels.classes:
        output_indices = (labels.values + labels.class_offsets[:-1]).ravel()
        prediction = np.bincount(output_indices, minlength=labels.output_count) / len(labels)
    else:
        prediction = labels.values.mean(axis=0)
    return lambda: (fold.test_labels, np.tile(prediction, (len(fold.test_labels), 1)))


def fit_knn(fold: Fold, threads: int | None) -> Predictor:
    """Fit KNN on min-max scaled numbers and one-hot categories. A large fold is tested on a sample of its rows."""
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler, OneHotEncoder

    with open_profile(fold.training_table, reset_to_paper_defaults(fold.config), None, threads) as (profile, _):
        schema = profile.schema
        matrix = np.concatenate([_mask_extreme_values(chunk.feature_matrix) for chunk in profile.iter_chunks(schema)])
    labels, row_count = fold.training_labels, len(matrix)
    is_unordered = schema.unordered_category_counts > 0
    one_hot = OneHotEncoder(handle_unknown="ignore", max_categories=_MAX_ONE_HOT_CATEGORIES, sparse_output=False)
    scaler = make_pipeline(MinMaxScaler(), SimpleImputer(keep_empty_features=True))
    preprocessor = make_column_transformer((one_hot, is_unordered), (scaler, ~is_unordered))
    knn_class = KNeighborsClassifier if labels.classes else KNeighborsRegressor
    knn = knn_class(min(fold.config.vote_options.k, row_count), algorithm="brute", n_jobs=resolve_thread_count(threads))
    # scikit-learn breaks ties by row order, which would bias a table that is sorted by label.
    rng = np.random.default_rng(fold.config.seed)
    order = rng.permutation(row_count)
    estimator = make_pipeline(preprocessor, knn).fit(matrix[order], _to_sklearn_target(labels[order]))
    test_indices = rng.permutation(len(fold.test_labels))[: max(_MIN_KNN_TEST_ROWS, _MAX_KNN_PAIRS // row_count)]

    def predict() -> tuple[EncodedLabels, np.ndarray]:
        test_matrix = _build_test_matrix(fold, schema)[test_indices]
        return fold.test_labels[test_indices], _predict_outputs(estimator, test_matrix, labels)

    return predict


def fit_forest(fold: Fold, threads: int | None) -> Predictor:
    """Fit scikit-learn's default random forest of the same shape, on the training sample of an untuned `compress`."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    config = reset_to_paper_defaults(fold.config)
    with open_profile(fold.training_table, config, None, threads) as (profile, _):
        sample = TrainingSample.from_profile(profile, None)
    assert sample.labels is not None
    labels = sample.labels.reindex_classes(fold.training_labels.classes)
    labels = replace(labels, class_weight=fold.training_labels.class_weight)
    forest_class = RandomForestClassifier if labels.classes else RandomForestRegressor
    estimator = forest_class(
        config.resolve_tree_count(len(sample.schema.features)),
        max_depth=config.tree_depth,
        random_state=config.seed % (1 << 32),
        n_jobs=resolve_thread_count(threads),
    )
    estimator.fit(_mask_extreme_values(sample.feature_matrix), _to_sklearn_target(labels), labels.row_weights)
    return lambda: (fold.test_labels, _predict_outputs(estimator, _build_test_matrix(fold, sample.schema), labels))


def fit_boosting(fold: Fold, threads: int | None) -> Predictor:
    """Fit gradient-boosted trees on the source rows."""
    with open_profile(fold.training_table, reset_to_paper_defaults(fold.config), None, threads) as (profile, _):
        schema = profile.schema
        matrix = np.concatenate([chunk.feature_matrix for chunk in profile.iter_chunks(schema)])
    return _fit_boosted_trees(fold, schema, matrix, threads)


def fit_decoded(fold: Fold, threads: int | None) -> Predictor:
    """Fit the model of `fit_boosting` on the decoded training rows. It is tested on source rows."""
    with fit_and_encode(fold.training_table, fold.config, threads=threads) as (metadata, batches):
        row_source = InMemoryRowSource(metadata, batches, threads)
    schema = metadata.model.schema
    frames = (frame for batch in row_source.iter_batches() for frame in decode_features(row_source, batch.codes))
    matrix = np.concatenate([matrix for frame in frames for matrix in schema.iter_matrices(frame)])
    return _fit_boosted_trees(fold, schema, matrix, threads)


def fit_ercp(fold: Fold, threads: int | None) -> Predictor:
    config = reset_to_paper_defaults(fold.config).apply_ercp_defaults()
    return fit_bitpaths(fold._replace(config=config), threads)


def fit_bitpaths(fold: Fold, threads: int | None) -> Predictor:
    metadata, codes = encode_training_rows(fold, threads)
    voter = NeighborVoter(metadata.model.forest, codes, fold.training_labels, threads)
    return lambda: (fold.test_labels, predict_from_codes(voter, metadata, encode_test_rows(fold, metadata, threads)))


METHODS: dict[str, Callable[[Fold, int | None], Predictor]] = {
    "baseline": fit_baseline,
    "knn": fit_knn,
    "forest": fit_forest,
    "ercp": fit_ercp,
    "bitpaths": fit_bitpaths,
    "boosting": fit_boosting,
    "decoded": fit_decoded,
}
"""The keys are the public values of ``methods=``."""


def reset_to_paper_defaults(config: TrainingConfig) -> TrainingConfig:
    """Keep the column roles, the forest's shape and k, and reset the other hyperparameters to the paper's."""
    return replace(
        config, forest=None, tune=False, tolerance=None, metric=None, weights=None, predictor=None, hyperparameters={}
    )


def encode_training_rows(fold: Fold, threads: int | None) -> tuple[DatasetMetadata, Codes]:
    """Fit a model on the training rows, and return its metadata and their codes."""
    with fit_and_encode(fold.training_table, fold.config, threads=threads) as (metadata, batches):
        return metadata, np.concatenate([batch.codes for batch in batches])


def encode_test_rows(fold: Fold, metadata: DatasetMetadata, threads: int | None) -> Codes:
    return np.concatenate(list(metadata.model.encode_table(fold.test_table, threads)))


def predict_from_codes(voter: NeighborVoter, metadata: DatasetMetadata, codes: Codes) -> np.ndarray:
    """Predict with the default predictor of `metadata`."""
    if metadata.blend:
        return voter.predict_blend(metadata.blend, codes)
    return voter.predict(codes, metadata.metric, [metadata.k], [metadata.weights])[0]


def _fit_boosted_trees(fold: Fold, schema: Schema, feature_matrix: np.ndarray, threads: int | None) -> Predictor:
    """Fit scikit-learn's histogram gradient boosting, with one model per target."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    labels, feature_matrix = fold.training_labels, _mask_extreme_values(feature_matrix)
    # scikit-learn cannot bin a column without values.
    indices = np.flatnonzero(~np.isnan(feature_matrix).all(axis=0))
    if not len(indices):
        return fit_baseline(fold, threads)
    category_counts = schema.unordered_category_counts
    is_unordered = (category_counts > 0) & (category_counts <= _MAX_BOOSTING_CATEGORIES)
    estimator_class = HistGradientBoostingClassifier if labels.classes else HistGradientBoostingRegressor
    # Early stopping would need a stratified split, which fails on a class with one row.
    template = estimator_class(
        categorical_features=is_unordered[indices], early_stopping=False, random_state=fold.config.seed % (1 << 32)
    )
    with threadpool_limits(resolve_thread_count(threads), "openmp"):
        estimators = [clone(template).fit(feature_matrix[:, indices], y, labels.row_weights) for y in labels.values.T]

    def predict() -> tuple[EncodedLabels, np.ndarray]:
        test_matrix = _build_test_matrix(fold, schema, indices)[:, indices]
        outputs = np.zeros((len(test_matrix), labels.output_count))
        with threadpool_limits(resolve_thread_count(threads), "openmp"):
            for index, estimator in enumerate(estimators):
                if labels.classes:  # With one class, `predict_proba` still returns two columns.
                    probabilities = estimator.predict_proba(test_matrix)[:, : len(estimator.classes_)]
                    output_indices = labels.class_offsets[index] + estimator.classes_
                    outputs[:, output_indices] = probabilities / probabilities.sum(axis=1, keepdims=True)
                else:
                    outputs[:, index] = estimator.predict(test_matrix)
        return fold.test_labels, outputs

    return predict


def _mask_extreme_values(feature_matrix: np.ndarray) -> np.ndarray:
    """Replace infinities and values near the float32 limit, which scikit-learn rejects, with NaN."""
    return np.where(np.abs(feature_matrix) < _MAX_MAGNITUDE, feature_matrix, np.nan)


def _build_test_matrix(fold: Fold, schema: Schema, required_features: FeatureIndices = None) -> np.ndarray:
    return _mask_extreme_values(np.concatenate(list(schema.iter_matrices(fold.test_table, required_features))))


def _to_sklearn_target(labels: EncodedLabels) -> np.ndarray:
    return labels.values[:, 0] if labels.values.shape[1] == 1 else labels.values


def _predict_outputs(estimator: BaseEstimator, feature_matrix: np.ndarray, labels: EncodedLabels) -> np.ndarray:
    """Return predictions of shape (n_rows, n_outputs). A class that is absent from training has probability 0."""
    if not labels.classes:
        return estimator.predict(feature_matrix).reshape(len(feature_matrix), -1)
    classes, probabilities = estimator.classes_, estimator.predict_proba(feature_matrix)
    if not isinstance(probabilities, list):
        classes, probabilities = [classes], [probabilities]
    outputs = np.zeros((len(feature_matrix), labels.output_count))
    for offset, class_indices, values in zip(labels.class_offsets[:-1], classes, probabilities, strict=True):
        outputs[:, offset + class_indices] = values
    return outputs
