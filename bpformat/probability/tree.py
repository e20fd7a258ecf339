"""The public probability tree."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from bpformat._utils.storage import Location, resolve_url, resolve_urls
from bpformat._utils.validation import validate_integer
from bpformat.errors import InputError
from bpformat.probability.binning import Bins
from bpformat.probability.conditions import Given, Selection, parse_given
from bpformat.probability.distribution import Condition, RowDistribution
from bpformat.probability.document import get_tree_kind
from bpformat.probability.domain import ColumnDomain
from bpformat.probability.fitting import fit_tree
from bpformat.probability.nodes import Node
from bpformat.probability.outline import build_graph, format_outline
from bpformat.probability.sampling import FrameDecoder
from bpformat.probability.serialization import TreeContent, read_tree, write_tree
from bpformat.tables.chunks import compute_chunk_rows
from bpformat.tables.table import Table
from bpformat.typing import ColumnName, StorageOptions, StrPath, TableLike

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

    from bpformat.probability.report import Report

type Seed = int | np.random.Generator | None

_DEFAULT_COMPARISON_ROWS = 100_000


class ProbabilityTree:
    """The joint distribution of a table, as a tree with one level per column.

    Create a tree with `fit`, `load` or `bpformat.open` instead of calling the constructor.

    Parameters
    ----------
    domains : sequence of ColumnDomain
        The distinct values of each column.
    distribution : RowDistribution
        The distribution over rows of value indices.
    min_count : int
        The value that was passed to `fit`.
    column_levels : sequence of int
        The level of each column of a sample.

    Attributes
    ----------
    min_count : int
        1 for an exact tree. For a generalizing tree, the minimum number of rows in a context.

    Examples
    --------
    >>> import bpformat as bp
    >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
    >>> tree = bp.ProbabilityTree.fit(table)
    >>> tree.probability({"walk": True})
    0.5
    >>> tree.sample(10, seed=0).shape
    (10, 2)
    """

    def __init__(
        self,
        domains: Sequence[ColumnDomain],
        distribution: RowDistribution,
        min_count: int,
        column_levels: Sequence[int],
    ) -> None:
        self._column_levels = column_levels
        self._domains = domains
        self._distribution = distribution
        self.min_count = min_count

    @classmethod
    def fit(
        cls,
        table: TableLike,
        *,
        columns: Sequence[ColumnName] | None = None,
        bins: Bins = None,
        min_count: int = 1,
        storage_options: StorageOptions | None = None,
    ) -> Self:
        """Build a tree from the rows of a table.

        Parameters
        ----------
        table : TableLike of shape (n_rows, n_columns)
            Any table that `bpformat.compress` accepts.
        columns : sequence of str or int, optional
            The column of each level, from the root. By default, all columns of `table`: in its order for an exact
            tree, and otherwise in an order that is chosen from the data.
        bins : int or dict, optional
            ``{column: count or edges}``, or one count for every numeric column with more distinct values than that.
            A count gives intervals with approximately equal row counts. Intervals are closed on the right.
            Times can be binned too; one count for all columns applies to them only if `min_count` is above 1.
        min_count : int, default 1
            1 builds an exact tree, which stores the table's rows and can only resample them. A larger value builds a
            generalizing tree, which stores no context or value with fewer rows than this. It bins numbers and times
            with rare values automatically, and samples values within those bins.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.

        Returns
        -------
        ProbabilityTree
            The fitted tree.

        Raises
        ------
        InputError
            If a parameter is invalid, the table has fewer than `min_count` rows, or an exact tree would exceed the
            size limit of the file format.

        Warns
        -----
        Notice
            If values with fewer than `min_count` rows are pooled.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"age": [5, 30, 40, 70], "employed": [False, True, True, False]}
        >>> bp.ProbabilityTree.fit(table)
        <Exact probability tree: 4 rows, 2 columns>
        >>> bp.ProbabilityTree.fit(table, bins={"age": [0, 18, 65, 120]}).root.counts
        [2, 1, 1]
        """
        table = resolve_urls(table, storage_options)
        return cls(*fit_tree(table, columns, bins, min_count))

    @classmethod
    def load(cls, path: StrPath, *, storage_options: StorageOptions | None = None) -> Self:
        """Read a ``.ptree`` file and validate all of it.

        Parameters
        ----------
        path : str or path-like
            A file that `save` wrote.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.

        Returns
        -------
        ProbabilityTree
            The tree, in memory. The file is closed.

        Raises
        ------
        CorruptFileError
            If the file is corrupt or is not a probability tree.
        UnsupportedVersionError
            If the file has a newer format version.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.save("walks.ptree", overwrite=True)
        >>> bp.ProbabilityTree.load("walks.ptree")
        <Exact probability tree: 4 rows, 2 columns>
        """
        path = resolve_url(path, storage_options)
        return cls(*read_tree(path))

    def save(self, path: StrPath, *, overwrite: bool = False, storage_options: StorageOptions | None = None) -> None:
        """Write the tree to a ``.ptree`` file atomically.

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
        FileExistsError
            If `path` exists and `overwrite` is False.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.save("walks.ptree", overwrite=True)
        >>> bp.open("walks.ptree").rows
        4
        """
        path = resolve_url(path, storage_options)
        content = TreeContent(self._domains, self._distribution, self.min_count, self._column_levels)
        write_tree(path, content, overwrite=overwrite)

    def __enter__(self) -> Self:
        """Support ``with bpformat.open(path)`` for every file type. A tree has no resources to release."""
        return self

    def __exit__(self, *exception_info: object) -> None:
        return None

    @property
    def columns(self) -> list[ColumnName]:
        """The column of each level.

        Returns
        -------
        list of str or int of length n_columns
            The column names, from the root. In a generalizing tree, this can differ from the order in a sample.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.columns
        ['sky', 'walk']
        """
        return [domain.name for domain in self._domains]

    @property
    def rows(self) -> int:
        """The number of rows in the source table.

        Returns
        -------
        int
            The row count, including duplicates.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.rows
        4
        """
        return self._distribution.row_count

    @property
    def root(self) -> Node:
        """The root node.

        Returns
        -------
        Node
            The distribution of the first column. ``node[value]`` is the subtree of a value.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.root.values, tree.root.probabilities
        (['sun', 'rain'], [0.75, 0.25])
        """
        return Node(self._distribution, self._domains, 0, self._distribution.root_key)

    def sample(
        self, n: int, *, seed: Seed = None, given: Given = None, intervals: bool | None = None
    ) -> "pd.DataFrame":
        """Draw random rows. An exact tree returns independent rows of the source table.

        A generalizing tree draws from each context without replacement, and refills it when it is exhausted.

        Parameters
        ----------
        n : int
            The number of rows.
        seed : int or numpy.random.Generator, optional
            The source of randomness. An integer gives the same rows before and after `save`. By default, each call
            gives different rows.
        given : dict, str or list of str, optional
            A condition on any columns, as in `probability`.
        intervals : bool, optional
            Whether a binned column has its intervals, as an ordered categorical, or values that are drawn within
            them. By default, it has intervals if `bins` selected it, and values if `fit` binned it automatically.

        Returns
        -------
        pandas.DataFrame of shape (n, n_columns)
            Rows that satisfy `given`, in the source dtypes and in the order of the table or of `columns`.

        Raises
        ------
        InputError
            If a parameter is invalid, `given` is impossible, or `given` is too rare in a generalizing tree.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.sample(2, seed=0, given={"walk": True})
           sky  walk
        0  sun  True
        1  sun  True
        """
        return self._create_frame_sampler(n, seed, given, intervals)(n)

    def batches(
        self, n: int, *, seed: Seed = None, given: Given = None, intervals: bool | None = None
    ) -> "Iterator[pd.DataFrame]":
        """Draw the same rows as `sample`, in DataFrames of bounded size.

        Parameters
        ----------
        n : int
            The number of rows.
        seed : int or numpy.random.Generator, optional
            The source of randomness. An integer gives the same rows before and after `save`. By default, each call
            gives different rows.
        given : dict, str or list of str, optional
            A condition on any columns, as in `probability`.
        intervals : bool, optional
            Whether a binned column has its intervals, as an ordered categorical, or values that are drawn within
            them. By default, it has intervals if `bins` selected it, and values if `fit` binned it automatically.

        Returns
        -------
        iterator of pandas.DataFrame
            At least one frame, with `n` rows in total.

        Raises
        ------
        InputError
            If a parameter is invalid, `given` is impossible, or `given` is too rare in a generalizing tree.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> sum(len(frame) for frame in tree.batches(200_000, seed=0))
        200000
        """
        draw_frame = self._create_frame_sampler(n, seed, given, intervals)
        batch_size = compute_chunk_rows(len(self._domains))
        return (draw_frame(min(batch_size, n - start)) for start in range(0, max(n, 1), batch_size))

    def oracle(self, record: Iterable[object]) -> list[float]:
        """Compute the probability of each value of a record, conditional on the preceding values.

        Parameters
        ----------
        record : iterable
            At most n_columns values, in the order of `columns`.

        Returns
        -------
        list of float
            One probability per value. The list ends with 0.0 at the first value that has no branch.

        Raises
        ------
        InputError
            If `record` is a scalar, a string or a dict, or has too many values.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.oracle(["rain", False])
        [0.25, 1.0]
        >>> tree.oracle(["snow", False])
        [0.0]
        """
        if isinstance(record, str | Mapping) or not isinstance(record, Iterable):
            raise InputError(
                f"record must be a list of values in column order, got {type(record).__name__}; "
                "for a dict, use probability()."
            )
        values = list(record)
        if len(values) > len(self._domains):
            raise InputError(f"record has {len(values)} values, but the tree has only {len(self._domains)} columns.")
        probabilities, key = [], self._distribution.root_key
        for domain, value in zip(self._domains, values, strict=False):
            try:
                code = domain.find_code(value)
            except InputError:
                code = -1
            probability, key = self._distribution.follow_branch(key, code) if code >= 0 else (0.0, key)
            probabilities.append(probability)
            if probability == 0:
                break
        return probabilities

    def max_record(self) -> tuple[list[object], list[float]]:
        """Follow the most probable branch at each node. This greedy path can differ from the `mode`.

        Returns
        -------
        values : list of length n_columns
            The values on the path.
        probabilities : list of float of length n_columns
            The conditional probability of each value.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.max_record()
        (['sun', True], [0.75, 0.666...])
        """
        values, probabilities = [], []
        node: Node | None = self.root
        while node is not None:
            values.append(node.get_value(0))
            probabilities.append(node.probabilities[0])
            node = node.get_subtree(0)
        return values, probabilities

    def mode(self) -> tuple[list[object], float]:
        """Find the most probable complete record.

        Returns
        -------
        values : list of length n_columns
            The values of the record.
        probability : float
            The joint probability of the record.

        Raises
        ------
        InputError
            If the search in a generalizing tree exceeds its work limit. `max_record` has no limit.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.mode()
        (['sun', True], 0.5)
        """
        codes, probability = self._distribution.find_mode()
        return [domain.python_values[code] for domain, code in zip(self._domains, codes, strict=True)], probability

    def probability(self, given: Given, *, tolerance: float | None = None) -> float:
        """Compute the probability that a row satisfies a condition.

        Parameters
        ----------
        given : dict, str, list of str or None
            A condition ``{column: value, range or list of them}`` on any columns. None matches a missing value. A
            range is a `pandas.Interval`, or a `slice` that includes both bounds. Text such as ``"age>=18"`` or
            ``"city=Oslo"`` is a condition as on the command line.
        tolerance : float, optional
            The relative standard error, between 0 and 1, of an estimate. It applies only if exact inference in a
            generalizing tree exceeds its work limit.

        Returns
        -------
        float
            The probability.

        Raises
        ------
        InputError
            If a parameter is invalid, or inference exceeds its work limit. Without `tolerance`, no estimate is tried.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.probability({"sky": "sun", "walk": [True, None]})
        0.5
        """
        if tolerance is not None and not 0 < tolerance < 1:
            raise InputError(f"tolerance must be between 0 and 1, got {tolerance}.")
        return self._distribution.compute_probability(_to_condition(self._parse_given(given)), tolerance)

    def count(self, given: Given) -> int:
        """Count the source rows that satisfy a condition.

        Parameters
        ----------
        given : dict, str, list of str or None
            A condition on any columns, as in `probability`.

        Returns
        -------
        int
            The number of rows. In a generalizing tree, it includes the rows that were pooled into these values, and
            all rows of each bin that the condition overlaps.

        Raises
        ------
        InputError
            If `given` is invalid, or has more than one column in a generalizing tree.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.count({"sky": "sun"})
        3
        """
        return self._distribution.count_rows(_to_condition(self._parse_given(given)))

    def compare(
        self,
        table: TableLike,
        sample: TableLike | None = None,
        *,
        holdout: TableLike | None = None,
        storage_options: StorageOptions | None = None,
    ) -> "Report":
        """Measure the similarity of a sample to a table, in the columns and bins of this tree.

        Parameters
        ----------
        table : TableLike
            The reference rows.
        sample : TableLike, optional
            The sampled rows. By default, 100,000 rows are drawn with seed 0.
        holdout : TableLike, optional
            Rows from the same source that the tree was not fitted on. `table` must then be the training rows.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.

        Returns
        -------
        Report
            The total variation distances and the fraction of copied rows. With `holdout`, also ``discriminator_auc``
            and ``dcr_share``.

        Raises
        ------
        InputError
            If a table lacks a column of the tree or has a value that cannot be cast to its type, or if `holdout` is
            given and it or `sample` has fewer than 10 rows.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> report = tree.compare(table)
        >>> report.sample_rows, bool(report.one_column.max() < 0.01)
        (100000, True)
        """
        table, sample, holdout = (resolve_urls(source, storage_options) for source in (table, sample, holdout))
        from bpformat.probability.comparison import build_report

        if sample is None:
            sample = self.batches(_DEFAULT_COMPARISON_ROWS, seed=0)
        return build_report([self._domains[level] for level in self._column_levels], table, sample, holdout)

    def text(self, *, depth: int | None = None, min_probability: float = 0.0, limit: int = 200) -> str:
        """Format the most probable branches as indented text. ``str(tree)`` uses the defaults.

        Parameters
        ----------
        depth : int, optional
            The maximum number of levels. By default, there is no maximum.
        min_probability : float, default 0.0
            The minimum probability of a path from the root.
        limit : int, default 200
            The maximum number of branches.

        Returns
        -------
        str
            A title, then one line per branch with its conditional probability. An ellipsis marks omitted branches.

        Raises
        ------
        InputError
            If `depth` is less than 1 or `min_probability` is not from 0 to 1.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> print(tree.text())
        Exact probability tree: 4 rows, 2 columns
        sky = sun  0.75
          walk = True  0.666667
          walk = False  0.333333
        sky = rain  0.25
          walk = False  1
        """
        return "\n".join([self._title, *format_outline(self.root, depth, min_probability, limit)])

    def to_networkx(self, *, depth: int | None = None, min_probability: float = 0.0) -> "nx.DiGraph":
        """Convert the tree to a directed graph.

        Parameters
        ----------
        depth : int, optional
            The maximum number of levels. By default, there is no maximum.
        min_probability : float, default 0.0
            The minimum probability of a path from the root.

        Returns
        -------
        networkx.DiGraph
            A graph rooted at node 0. Nodes have ``depth`` and the ``probability`` of their path, and all but the root
            have ``column`` and ``value``. The ``probability`` of an edge is conditional on its parent.

        Raises
        ------
        InputError
            If a parameter is out of range, or the graph would exceed 250,000 nodes.
        MissingExtraError
            If the ``plot`` extra is not installed.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> tree.to_networkx().nodes[1]
        {'column': 'sky', 'value': 'sun', 'depth': 1, 'probability': 0.75}
        """
        return build_graph(self.root, depth, min_probability)

    def draw(
        self,
        path: StrPath,
        *,
        depth: int = 5,
        min_probability: float = 0.0,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> list[Location]:
        """Draw an overview, and one page for each of up to 100 values of the first column.

        Parameters
        ----------
        path : str or path-like
            A ``.pdf`` file for all pages, or a ``.png`` or ``.svg`` file for the overview. The other pages are then
            named ``{stem}-1``, ``{stem}-2`` and so on.
        depth : int, default 5
            The maximum number of levels.
        min_probability : float, default 0.0
            The minimum probability of a path from the root.
        overwrite : bool, default False
            Whether to replace existing files.
        storage_options : dict, optional
            The fsspec options of a URL, such as its credentials.

        Returns
        -------
        list of path-like
            The files that were written.

        Raises
        ------
        InputError
            If a parameter is out of range, or `path` has another suffix.
        FileExistsError
            If a file exists and `overwrite` is False.
        MissingExtraError
            If the ``plot`` extra is not installed.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> [path.name for path in tree.draw("walks.svg", overwrite=True)]
        ['walks.svg', 'walks-1.svg', 'walks-2.svg']
        """
        path = resolve_url(path, storage_options)
        from bpformat._utils.plotting import save_figures
        from bpformat.probability.plotting import draw_tree_pages

        figures = draw_tree_pages(self.root, self.columns, self._title, depth, min_probability)
        return save_figures(figures, path, overwrite)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<{self._title}>"

    @property
    def _title(self) -> str:
        kind = get_tree_kind(self.min_count).title()
        title = f"{kind} probability tree: {self.rows:,} rows, {len(self._domains):,} columns"
        return title if self.min_count == 1 else f"{title}, min_count={self.min_count}"

    @cached_property
    def _column_lookup(self) -> Table:
        """A table without rows, which resolves column names and suggests corrections."""
        return Table(self.columns, lambda _: (), display_name="The tree")

    def _parse_given(self, given: Given) -> dict[int, Selection]:
        return parse_given(given, self._domains, self._column_lookup, is_exact=self.min_count == 1)

    def _create_frame_sampler(
        self, n: int, seed: Seed, given: Given, intervals: bool | None
    ) -> "Callable[[int], pd.DataFrame]":
        """Validate the parameters of `sample`, and return a function that draws a number of further rows."""
        if seed is not None and not isinstance(seed, np.random.Generator):
            seed = validate_integer("seed", seed, 0)
        rng, selections = np.random.default_rng(seed), self._parse_given(given)
        condition = _to_condition(selections)
        decoder = FrameDecoder(self._domains, self._column_levels, selections, intervals, rng)
        sampler = self._distribution.create_sampler(condition, validate_integer("n", n, 0), rng)
        if sampler is None:
            unmatched = [self._domains[level].name for level, fractions in condition.items() if not fractions.any()]
            reason = f"column {unmatched[0]!r} has no such value" if unmatched else "these values never occur together"
            raise InputError(f"No row satisfies given={given!r:.200}: {reason}; relax the condition.")
        return lambda row_count: decoder.decode(sampler(row_count))


def _to_condition(selections: Mapping[int, Selection]) -> Condition:
    return {level: selection.fractions for level, selection in selections.items()}
