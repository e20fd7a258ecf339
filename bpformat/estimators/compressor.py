"""Fitting, saving, loading and cloning for the estimators that are stored as dataset files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Self

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from bpformat._utils.storage import resolve_url
from bpformat.api.sources import open_dataset_source
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError
from bpformat.estimators.base import LabelsLike, TableEstimator
from bpformat.layouts.registry import resolve_layout, write_dataset_file
from bpformat.training.config import TrainingConfig
from bpformat.training.pipeline import fit_and_encode
from bpformat.typing import FOREST_KINDS, ForestLike, Layout, StorageOptions, StrPath, TableLike


class Compressor(TableEstimator, ABC):
    """An estimator whose fitted state is a dataset's metadata and batches, from either a table or a file."""

    forest: ForestLike | None

    def save(
        self,
        path: StrPath,
        *,
        layout: Layout | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the fitted estimator as a dataset file, for `load` or `bpformat.open`.

        Parameters
        ----------
        path : str or path-like
            The output file.
        layout : {"mapped", "archive", "hdf5", "ercp"}, optional
            The on-disk layout, as in `compress`.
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
        >>> bp.BitpathsClassifier(trees=5).fit(X, y).save("iris.bitpaths", overwrite=True)
        >>> with bp.open("iris.bitpaths") as ds:
        ...     len(ds)
        150
        """
        path = resolve_url(path, storage_options)
        check_is_fitted(self)
        layout = resolve_layout(path, layout)
        metadata, batches = self._export_dataset()
        write_dataset_file(path, layout, metadata, batches, overwrite=overwrite, threads=self._threads)

    @classmethod
    def load(cls, path: StrPath, *, storage_options: StorageOptions | None = None, **parameters: object) -> Self:
        """Load a fitted estimator from a file written by `save` or `compress`.

        The file is read into memory, so it can be modified or deleted afterwards.

        Parameters
        ----------
        path : str or path-like
            The dataset file.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.
        **parameters : object
            Constructor parameters, which override those stored in the file.

        Returns
        -------
        estimator
            A fitted instance of this class.

        Raises
        ------
        InputError
            If a classifier or regressor is loaded from a file with another task.
        CorruptFileError
            If the file is corrupt.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.compress(X, "iris.bitpaths", target=y, trees=5, overwrite=True).close()
        >>> classifier = bp.BitpathsClassifier.load("iris.bitpaths", k=3)
        >>> classifier.trees, classifier.k
        (5, 3)
        """
        path = resolve_url(path, storage_options)
        source = open_dataset_source(path, cls(**parameters)._threads)
        try:
            row_source = source.open_row_source()
            estimator = cls(**cls._read_parameters(row_source.metadata) | parameters)
            estimator._set_fitted_state(row_source.metadata, row_source.iter_batches())
        finally:
            source.close()
        estimator._restore_feature_names(estimator.model_.schema)
        return estimator

    def __sklearn_clone__(self) -> Self:
        # A fitted forest is a fixed input, like a vocabulary, and cloning it would discard its trees.
        return super().__sklearn_clone__().set_params(forest=self.forest)

    def _fit(self, X: TableLike, y: LabelsLike | None) -> Self:
        self._discard_model()
        with (
            self._open_training_table(X) as table,
            fit_and_encode(table, self._build_config(y), threads=self._threads) as (metadata, batches),
        ):
            self._set_fitted_state(metadata, batches)
        return self

    def _build_config(self, y: LabelsLike | None) -> TrainingConfig:
        """Build the training configuration from the parameters that are fields of `TrainingConfig`."""
        parameters = self.get_params(deep=False)
        options = {field.name: parameters[field.name] for field in fields(TrainingConfig) if field.name in parameters}
        options.update(forest=_validate_forest(self.forest), seed=self._draw_seed())
        options.update(self._resolve_target_options(y))
        return TrainingConfig(**options)

    @classmethod
    def _read_parameters(cls, metadata: DatasetMetadata) -> dict[str, object]:
        """Return the constructor parameters that a file stores."""
        model = metadata.model
        if model.kind in FOREST_KINDS and not model.layers:
            return {"forest": model.kind, "trees": model.trees, "depth": model.depth}
        return {"forest": model}

    @abstractmethod
    def _resolve_target_options(self, y: LabelsLike | None) -> dict[str, object]:
        """Return the `target` and `task` fields of the training configuration."""

    @abstractmethod
    def _set_fitted_state(self, metadata: DatasetMetadata, batches: Iterator[Batch]) -> None:
        """Set the fitted attributes. Set `model_` last, because it marks the estimator as fitted."""

    @abstractmethod
    def _export_dataset(self) -> tuple[DatasetMetadata, Iterable[Batch]]:
        """Return the metadata and batches that `save` writes."""


def _validate_forest(forest: ForestLike | None) -> ForestLike | None:
    """Unwrap a `FrozenEstimator`, and reject an unfitted estimator."""
    forest = forest.estimator if isinstance(forest, FrozenEstimator) else forest
    try:
        if isinstance(forest, BaseEstimator):
            check_is_fitted(forest)
    except NotFittedError:
        raise InputError(
            f"The {type(forest).__name__} passed as forest is not fitted; fit it first. In a parameter grid, "
            "wrap it in sklearn.frozen.FrozenEstimator, because cloning discards its trees."
        ) from None
    return forest
