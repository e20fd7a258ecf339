"""The ERCP matrix as a scikit-learn transformer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError
from bpformat.estimators.base import LabelsLike, RandomStateLike
from bpformat.estimators.encoder import ForestEncoder
from bpformat.forest.ercp import build_node_indicator, get_node_columns
from bpformat.forest.paths import codes_to_leaves, split_row_tasks
from bpformat.forest.structure import Forest
from bpformat.query.decoding import format_node_rules
from bpformat.tables.arrays import from_numpy
from bpformat.tables.io.resolve import resolve_table
from bpformat.training.config import TrainingConfig
from bpformat.typing import Codes, ForestLike, TableLike, Task


class ERCPEncoder(ForestEncoder):
    """Encode each row as a sparse vector that is nonzero at the forest nodes through which the row passes.

    Parameters
    ----------
    trees : int, optional
        The number of trees. The default is 50.
    depth : int, optional
        The maximum tree depth, which is the number of bits per tree. The default is 8.
    forest : {"random", "extra", "boosted", "clustering"} or fitted model, optional
        As in `compress`, but the default is "extra" with labels and "clustering" without.
    task : {"classification", "regression"}, optional
        The task, for ambiguous integer labels. By default it is inferred from `y`.
    weighted : bool, default False
        If true, a node's entries are ``1 / log2(1 + n)`` instead of 1, where ``n`` is the number of training rows
        that pass through it (at least 1).
    max_share : float, default 1.0
        Excludes the nodes through which more than this fraction of the training rows pass.
    random_state : int or RandomState, optional
        An integer produces the same forest as `compress` with that `seed`. By default, each fit differs.
    n_jobs : int, optional
        The thread count: 1 by default, and -1 for all cores. Results do not depend on it.

    Attributes
    ----------
    model_ : Model
        The forest with its schema, like `Dataset.forest`.
    nodes_ : ndarray of shape (n_nodes,)
        For each output column, its index in the unfiltered matrix.
    node_weights_ : ndarray of shape (n_nodes,) or None
        For each output column, the value of its nonzero entries. None unless `weighted`.

    Notes
    -----
    With `weighted` or `max_share`, the encoder stores the codes of the training rows, because a file has no other
    representation of node sizes.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bp.ERCPEncoder(trees=10, depth=1, random_state=0).fit_transform(X, y).shape
    (150, 30)
    """

    _output_parameters = ("weighted", "max_share")
    nodes_: np.ndarray
    node_weights_: np.ndarray | None
    _training_codes: Codes | None

    def __init__(
        self,
        trees: int | None = None,
        depth: int | None = None,
        *,
        forest: ForestLike | None = None,
        task: Task | None = None,
        weighted: bool = False,
        max_share: float = 1.0,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.trees, self.depth, self.forest, self.task = trees, depth, forest, task
        self.weighted, self.max_share, self.random_state, self.n_jobs = weighted, max_share, random_state, n_jobs

    def transform(self, X: TableLike) -> csr_array:
        """Encode rows as node indicators.

        Parameters
        ----------
        X : table-like of shape (n_queries, n_features)
            The query rows. Named columns are matched by name.

        Returns
        -------
        csr_array of shape (n_queries, n_nodes)
            The columns are grouped by tree. A tree's nodes are in preorder, or in an imported model's own order.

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
        >>> bp.ERCPEncoder(trees=2, depth=1, random_state=0).fit(X, y).transform(X[:1]).nnz
        4
        """
        codes = self._encode(X)
        forest = self.model_.forest
        matrix = build_node_indicator(forest, codes_to_leaves(forest, codes, self._threads), self._threads)
        if len(self.nodes_) < forest.node_count:
            matrix = matrix[:, self.nodes_]
        if self.node_weights_ is not None:
            matrix.data = self.node_weights_[matrix.indices]
        return matrix

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the name and rule of each output column's node.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input columns. They must equal `feature_names_in_` if that is defined.

        Returns
        -------
        ndarray of str objects
            Names such as ``tree0_node5: age > 40.5 and job in {'cook', 'nurse'}``. A deep forest's have no rule.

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
        >>> bp.ERCPEncoder(trees=2, depth=1).fit(X, y).get_feature_names_out()[0]
        'tree0_node0: any row'
        """
        input_names = self._validate_input_features(input_features)
        forest, schema = self.model_.forest, self.model_.schema
        tree_indices = np.searchsorted(forest.tree_offsets, self.nodes_, "right") - 1
        node_indices = self.nodes_ - forest.tree_offsets[tree_indices]
        pairs = zip(tree_indices.tolist(), node_indices.tolist(), strict=True)
        node_names = np.array([f"tree{tree}_node{node}" for tree, node in pairs], object)
        if self.model_.layers:  # A deep forest's last layer tests leaves, not the table's columns.
            return node_names
        feature_names = [name if isinstance(name, str) else f"x{name}" for name in schema.names]
        if input_features is not None and not any(isinstance(name, str) for name in schema.names):
            feature_names = input_names[schema.find_positions(resolve_table(input_names[None]))].tolist()
        rules = np.empty(forest.node_count, object)
        rules[get_node_columns(forest)] = format_node_rules(self.model_, feature_names)
        return node_names + ": " + rules[self.nodes_]

    def _build_config(self, y: LabelsLike | None) -> TrainingConfig:
        return super()._build_config(y).apply_ercp_defaults()

    def _set_fitted_state(self, metadata: DatasetMetadata, batches: Iterator[Batch]) -> None:
        if not (isinstance(self.max_share, Real) and 0 < self.max_share <= 1):
            raise InputError(f"max_share must be a number > 0 and <= 1, got {self.max_share!r}.")
        forest = metadata.model.forest
        self.nodes_, self.node_weights_, self._training_codes = np.arange(forest.node_count), None, None
        if self.weighted or self.max_share < 1:
            code_chunks = [batch.codes for batch in batches]
            if not code_chunks:
                raise InputError(
                    "weighted and max_share need stored rows, but the file has none; "
                    "pass its forest as forest= and fit on a table."
                )
            self._training_codes = np.concatenate(code_chunks)
            node_sizes = _count_rows_per_node(forest, self._training_codes, self._threads)
            self.nodes_ = np.flatnonzero(node_sizes / len(self._training_codes) <= self.max_share)
            if not len(self.nodes_):
                raise InputError(
                    f"Every node contains more than max_share={self.max_share} of the rows "
                    f"(n_samples={node_sizes.max()}); increase max_share, or train deeper trees on more rows."
                )
            if self.weighted:
                self.node_weights_ = 1 / np.log2(1 + np.maximum(node_sizes[self.nodes_], 1))
        self.model_ = metadata.model

    def _export_dataset(self) -> tuple[DatasetMetadata, Iterable[Batch]]:
        metadata, _ = super()._export_dataset()
        metadata, codes = replace(metadata, metric="ercp"), self._training_codes
        if codes is None:
            return metadata, []
        return replace(metadata, next_id=len(codes)), [Batch(codes, from_numpy(np.arange(len(codes))))]


def _count_rows_per_node(forest: Forest, codes: Codes, threads: int) -> NDArray[np.int64]:
    """Compute the column sums of the unfiltered matrix without building it."""
    counts = np.zeros(forest.node_count, np.int64)
    for row_range in split_row_tasks(forest, len(codes)):
        np.add.at(counts, codes_to_leaves(forest, codes[row_range], threads).ravel(), 1)
    for level in reversed(range(forest.depth)):
        split_nodes = np.flatnonzero((forest.level == level) & ~forest.is_leaf)
        counts[split_nodes] = counts[split_nodes + 1] + counts[forest.right[split_nodes]]
    counts_by_column = np.empty_like(counts)
    counts_by_column[get_node_columns(forest)] = counts
    return counts_by_column
