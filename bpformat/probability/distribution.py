"""The interface that the exact tree and the generalizing tree implement, on integer codes.

A code is the index of a value in its column's `ColumnDomain`, and a level is the index of a column in the tree.
Matrices of codes are indexed as `codes[level, row]`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from bpformat.typing import FloatArray, IntArray

type Condition = Mapping[int, FloatArray]
"""For each constrained level, the fraction of each code's rows that is allowed. It is 0 or 1 in an exact tree."""

type NodeKey = tuple[int, ...]
"""The identifier of a node. It is opaque outside the distribution that returned it."""

type Sampler = Callable[[int], SampledCodes]
"""A function that draws the given number of further rows."""


class SampledCodes(NamedTuple):
    """The rows `codes[:, row_indices]`, or all of `codes`. Deferring the indexing decodes a repeated row only once."""

    codes: IntArray
    row_indices: IntArray | None = None


class RowDistribution(Protocol):
    """A probability distribution over rows of codes."""

    @property
    def row_count(self) -> int:
        """The number of rows in the source table."""

    @property
    def root_key(self) -> NodeKey: ...

    def get_branches(self, key: NodeKey) -> tuple[IntArray, IntArray]:
        """Return the codes that can follow a node, in increasing order, and their counts."""

    def follow_branch(self, key: NodeKey, code: int) -> tuple[float, NodeKey]:
        """Return the conditional probability of `code` at a node, and the key of the child node."""

    def count_rows(self, condition: Condition) -> int:
        """Return the number of source rows that satisfy `condition`."""

    def compute_probability(self, condition: Condition, tolerance: float | None) -> float:
        """Return the probability of `condition`. `tolerance` allows an estimate with that relative standard error."""

    def find_mode(self) -> tuple[IntArray, float]:
        """Return the codes and the probability of the most probable record."""

    def create_sampler(self, condition: Condition, sample_size: int, rng: np.random.Generator) -> Sampler | None:
        """Return a sampler for `sample_size` rows in total, or None if `condition` is impossible.

        The sampled rows do not depend on the number of rows that each call requests.
        """

    def to_arrays(self) -> dict[str, IntArray]:
        """Return the flat arrays of `spec/ptree.md`."""
