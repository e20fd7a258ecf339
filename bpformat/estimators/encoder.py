"""The base class of `BitpathsEncoder` and `ERCPEncoder`."""

from collections.abc import Iterable
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.estimators.base import LabelsLike
from bpformat.estimators.compressor import Compressor
from bpformat.typing import Codes, TableLike


class ForestEncoder(TransformerMixin, Compressor):
    """A transformer whose output is derived from each row's paths through a forest."""

    _output_parameters: ClassVar[tuple[str, ...]]
    """The parameters that configure the output. A file stores them in its user metadata, under the class name."""

    def fit(self, X: TableLike, y: LabelsLike | None = None) -> Self:
        """Train the forest, unless `forest` is already fitted.

        Parameters
        ----------
        X : table-like of shape (n_rows, n_features)
            The training rows. Values may be numbers, categories, times or missing.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            The labels. Without them, clustering trees are trained.

        Returns
        -------
        self
            The fitted encoder.

        Raises
        ------
        ValueError
            If a parameter, `X` or `y` is invalid.

        Examples
        --------
        >>> import bpformat as bp
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bp.BitpathsEncoder(trees=5).fit(X, y).model_.kind
        'random'
        >>> bp.ERCPEncoder(trees=5).fit(X).model_.kind
        'clustering'
        """
        return self._fit(X, y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _resolve_target_options(self, y: LabelsLike | None) -> dict[str, object]:
        is_supervised = self.forest is None or (isinstance(self.forest, str) and self.forest != "clustering")
        return {"target": self._validate_labels(y)} if y is not None and is_supervised else {"task": None}

    def _encode(self, X: TableLike) -> Codes:
        queries = self._validate_queries(X)
        return np.concatenate([self.model_.empty_codes, *self.model_.encode_table(queries, self._threads)])

    def _validate_input_features(self, input_features: ArrayLike | None) -> NDArray[np.object_]:
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)

    def _export_dataset(self) -> tuple[DatasetMetadata, Iterable[Batch]]:
        parameters = {name: np.asarray(getattr(self, name)).item() for name in self._output_parameters}
        return DatasetMetadata(self.model_, metadata={type(self).__name__: parameters}), []

    @classmethod
    def _read_parameters(cls, metadata: DatasetMetadata) -> dict[str, object]:
        parameters = super()._read_parameters(metadata)
        saved = metadata.metadata.get(cls.__name__)
        if isinstance(saved, dict):
            parameters |= {name: saved[name] for name in cls._output_parameters if name in saved}
        return parameters
