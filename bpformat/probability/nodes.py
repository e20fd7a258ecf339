"""The public view of one node of a probability tree."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from bpformat.probability.distribution import NodeKey, RowDistribution
from bpformat.probability.domain import ColumnDomain
from bpformat.typing import ColumnName, IntArray


class Node:
    """The distribution of one column, conditional on the path from the root.

    Branches are ordered by decreasing count, with ties in value order. ``node[value]`` is the subtree of a value, and
    raises `KeyError` if the node has no such branch. ``len(node)`` counts the branches, and iteration yields their
    values. Get nodes from `ProbabilityTree.root` instead of calling the constructor.

    Parameters
    ----------
    distribution : RowDistribution
        The distribution of the tree.
    domains : sequence of ColumnDomain
        The domain of each column of the tree.
    level : int
        The index of the node's column.
    key : tuple of int
        The identifier of the node in `distribution`.

    Examples
    --------
    >>> import bpformat as bp
    >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
    >>> tree = bp.ProbabilityTree.fit(table)
    >>> tree.root
    <Node 'sky': 2 values>
    >>> tree.root["sun"].values
    [True, False]
    """

    def __init__(
        self, distribution: RowDistribution, domains: Sequence[ColumnDomain], level: int, key: NodeKey
    ) -> None:
        self._distribution = distribution
        self._domains = domains
        self._level = level
        self._key = key

    @property
    def column(self) -> ColumnName:
        """The name of the node's column.

        Returns
        -------
        str or int
            An element of `ProbabilityTree.columns`.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.column
        'sky'
        """
        return self._domains[self._level].name

    @property
    def values(self) -> list[object]:
        """The value of each branch.

        Returns
        -------
        list of length n_branches
            The values, most frequent first. A missing value is None, and a binned value is a `pandas.Interval`.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.values
        ['sun', 'rain']
        """
        return [self.get_value(rank) for rank in range(len(self))]

    @property
    def counts(self) -> list[int]:
        """The number of source rows for each branch.

        Returns
        -------
        list of int of length n_branches
            The counts, in decreasing order. In a generalizing tree, they are the counts in the path's context.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.counts
        [3, 1]
        """
        _, counts = self._branches
        return counts.tolist()

    @cached_property
    def probabilities(self) -> list[float]:
        """The conditional probability of each branch.

        Returns
        -------
        list of float of length n_branches
            `counts` divided by their sum.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.probabilities
        [0.75, 0.25]
        """
        _, counts = self._branches
        return (counts / counts.sum()).tolist()

    @property
    def subtrees(self) -> "list[Node | None]":
        """The child node of each branch.

        Returns
        -------
        list of length n_branches
            The nodes of the next column. Each is None if this is the last column.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.subtrees
        [<Node 'walk': 2 values>, <Node 'walk': 1 values>]
        """
        return [self.get_subtree(rank) for rank in range(len(self))]

    def get_value(self, rank: int) -> object:
        """Return ``values[rank]`` without building the list.

        Parameters
        ----------
        rank : int
            The index of a branch. The most frequent one is 0.

        Returns
        -------
        object
            The value of the branch.

        Raises
        ------
        IndexError
            If `rank` is out of range.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.get_value(1)
        'rain'
        """
        codes, _ = self._branches
        return self._domains[self._level].python_values[codes[rank]]

    def get_subtree(self, rank: int) -> "Node | None":
        """Return ``subtrees[rank]`` without building the list.

        Parameters
        ----------
        rank : int
            The index of a branch. The most frequent one is 0.

        Returns
        -------
        Node or None
            The child node, or None if this is the last column.

        Raises
        ------
        IndexError
            If `rank` is out of range and this is not the last column.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.get_subtree(1).values
        [False]
        """
        if self._level + 1 == len(self._domains):
            return None
        codes, _ = self._branches
        _, child_key = self._distribution.follow_branch(self._key, int(codes[rank]))
        return Node(self._distribution, self._domains, self._level + 1, child_key)

    def __len__(self) -> int:
        codes, _ = self._branches
        return len(codes)

    def __iter__(self) -> Iterator[object]:
        return iter(self.values)

    def __getitem__(self, value: object) -> "Node | None":
        codes, _ = self._branches
        ranks = np.flatnonzero(codes == self._domains[self._level].find_code(value))
        if not len(ranks):
            raise KeyError(value)
        return self.get_subtree(ranks[0])

    def __repr__(self) -> str:
        return f"<Node {self.column!r}: {len(self):,} values>"

    @cached_property
    def _branches(self) -> tuple[IntArray, IntArray]:
        """The codes and counts, by decreasing count."""
        codes, counts = self._distribution.get_branches(self._key)
        order = np.argsort(-counts, kind="stable")
        return codes[order], counts[order]
