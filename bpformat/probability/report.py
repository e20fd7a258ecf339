"""The result of comparing a sample with a table, as text and as the plots of the TreeGen paper."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bpformat._utils.plotting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PRIMARY_COLOR,
    create_figure,
    save_figures,
    truncate_text,
)
from bpformat._utils.storage import Location, resolve_url
from bpformat.probability.domain import format_value
from bpformat.typing import ColumnName, StorageOptions, StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_VALUES = 16
_MAX_PLOTTED_COLUMNS = 48
_PANELS_PER_PAGE = 12


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The similarity of a sample to a table, as `ProbabilityTree.compare` returns it.

    Each parameter is also an attribute. Distances are total variation distances: half the sum of the absolute
    differences between relative frequencies, from 0 (equal) to 1 (disjoint).

    Parameters
    ----------
    table_rows : int
        The number of rows in the table.
    sample_rows : int
        The number of rows in the sample.
    one_column : pandas.Series of length n_columns
        The distance for each column.
    two_column : pandas.Series of length n_pairs
        The distance for each pair of columns, or for a fixed random subset of 2,000 pairs.
    copied : float
        The fraction of sampled rows that equal a row that occurs exactly once in the table.
    frequencies : dict of pandas.DataFrame
        For each column, the relative frequency of each value, in the columns ``table`` and ``sample``.
    convergence : pandas.Series
        The mean one-column distance of prefixes of the sample, indexed by their row count.
    discriminator_auc : float or None
        The cross-validated AUC of a gradient-boosted classifier of sampled and held-out rows: 0.5 if it cannot
        distinguish them, and 1 if it always can. This and the remaining attributes are None without a holdout.
    dcr_share : float or None
        The fraction of sampled rows whose closest record is in the table rather than in the holdout, with a tie as
        one half: 0.5 without memorization, and 1 for copies of unique rows.
    discriminator_roc : pandas.Series or None
        The classifier's true positive rate, indexed by its false positive rate.
    closest_distances : pandas.DataFrame or None
        For up to 5,000 sampled rows, the distance to the closest record, in the columns ``table`` and ``holdout``.

    Examples
    --------
    >>> import bpformat as bp
    >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
    >>> tree = bp.ProbabilityTree.fit(table)
    >>> report = tree.compare(table, {"sky": ["sun", "rain"], "walk": [True, False]})
    >>> report.one_column.to_dict()
    {'sky': 0.25, 'walk': 0.0}
    >>> report.copied
    0.5
    """

    table_rows: int
    sample_rows: int
    one_column: pd.Series
    two_column: pd.Series
    copied: float
    frequencies: dict[ColumnName, pd.DataFrame]
    convergence: pd.Series
    discriminator_auc: float | None = None
    dcr_share: float | None = None
    discriminator_roc: pd.Series | None = None
    closest_distances: pd.DataFrame | None = None

    def __repr__(self) -> str:
        lines = [f"A sample of {self.sample_rows:,} rows against a table of {self.table_rows:,}"]
        for title, distances in [("One-column", self.one_column), ("Two-column", self.two_column)]:
            if len(distances):
                maximum = f"{distances.max():.4f} at {distances.idxmax()!r}"
                lines.append(f"{title} total-variation distance: mean {distances.mean():.4f}, largest {maximum}")
        lines.append(f"Sampled rows that copy a unique row of the table: {self.copied:.2%}")
        if self.dcr_share is not None:
            lines.append(f"Discriminator AUC against the holdout (ideal 0.5): {self.discriminator_auc:.3f}")
            lines.append(
                f"DCR share, sampled rows nearer to the table than the holdout (ideal 0.5): {self.dcr_share:.3f}"
            )
        return "\n".join(lines)

    def draw(
        self, path: StrPath, *, overwrite: bool = False, storage_options: StorageOptions | None = None
    ) -> list[Location]:
        """Plot the convergence, the frequencies of the first 48 columns, and any comparison with a holdout.

        Parameters
        ----------
        path : str or path-like
            A ``.pdf`` file for all pages, or a ``.png`` or ``.svg`` file for the first page. The other pages are
            then named ``{stem}-1``, ``{stem}-2`` and so on.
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
            If `path` has another suffix.
        FileExistsError
            If a file exists and `overwrite` is False.
        MissingExtraError
            If the ``plot`` extra is not installed.

        Examples
        --------
        >>> import bpformat as bp
        >>> table = {"sky": ["sun", "sun", "sun", "rain"], "walk": [True, True, False, False]}
        >>> tree = bp.ProbabilityTree.fit(table)
        >>> [path.name for path in tree.compare(table).draw("report.svg", overwrite=True)]
        ['report.svg', 'report-1.svg']
        """
        path = resolve_url(path, storage_options)
        names = list(self.frequencies)[:_MAX_PLOTTED_COLUMNS]
        names_by_page = itertools.batched(names, _PANELS_PER_PAGE, strict=False)
        frequency_pages = [self._plot_frequencies(page_names) for page_names in names_by_page]
        return save_figures([self._plot_convergence(), *frequency_pages, *self._plot_holdout()], path, overwrite)

    def _plot_holdout(self) -> "list[Figure]":
        if self.discriminator_roc is None or self.closest_distances is None:
            return []
        figure = create_figure(10, 4.5, "constrained")
        roc_axes = figure.add_subplot(1, 2, 1, title=f"Discriminator AUC {self.discriminator_auc:.3f}")
        roc_axes.plot(self.discriminator_roc, color=PRIMARY_COLOR, label="discriminator")
        roc_axes.plot([0, 1], [0, 1], "--", color=MUTED_COLOR, label="indistinguishable")
        roc_axes.set(xlabel="Held-out rows classified as sampled", ylabel="Sampled rows classified as sampled")
        roc_axes.legend()
        distance_axes = figure.add_subplot(1, 2, 2, title=f"DCR share {self.dcr_share:.3f}")
        distance_axes.ecdf(self.closest_distances["table"], color=PRIMARY_COLOR, label="in the table")
        distance_axes.ecdf(self.closest_distances["holdout"], color=ACCENT_COLOR, label="in the holdout")
        distance_axes.set(xlabel="Distance to the closest record", ylabel="Cumulative fraction of sampled rows")
        distance_axes.legend(loc="lower right")
        return [figure]

    def _plot_convergence(self) -> "Figure":
        figure = create_figure(7, 4.5, "constrained")
        axes = figure.add_subplot(xscale="log", xlabel="Sampled rows", ylabel="Mean one-column distance")
        row_counts, distances = self.convergence.index.to_numpy(), self.convergence.to_numpy()
        expected_distances = distances[0] * np.sqrt(row_counts[0] / row_counts)
        axes.plot(row_counts, distances, "o-", color=PRIMARY_COLOR, label="sample")
        axes.plot(row_counts, expected_distances, "--", color=MUTED_COLOR, label="1 / \N{SQUARE ROOT}rows")
        axes.set(title="Convergence", yscale="log" if distances.any() else "linear")
        axes.legend()
        return figure

    def _plot_frequencies(self, names: Sequence[ColumnName]) -> "Figure":
        grid_columns = min(len(names), 3)
        grid_rows = math.ceil(len(names) / grid_columns)
        figure = create_figure(4.4 * grid_columns, 2.9 * grid_rows + 0.3, "constrained")
        for panel, name in enumerate(names, 1):
            frequencies = self.frequencies[name]
            top_indices = np.argsort(-frequencies.sum(axis=1).to_numpy(), kind="stable")[:_MAX_PLOTTED_VALUES]
            plotted = frequencies.iloc[np.sort(top_indices)]
            axes, y = figure.add_subplot(grid_rows, grid_columns, panel), np.arange(len(plotted))
            axes.barh(y - 0.2, plotted["table"], 0.4, color=PRIMARY_COLOR, label="table")
            axes.barh(y + 0.2, plotted["sample"], 0.4, color=ACCENT_COLOR, label="sample")
            tick_labels = [truncate_text(format_value(value)) for value in plotted.index]
            axes.set_yticks(y, tick_labels, fontsize=8, parse_math=False)
            axes.invert_yaxis()
            suffix = f" (top {len(plotted)} of {len(frequencies):,})" if len(plotted) < len(frequencies) else ""
            title = f"{truncate_text(name)}{suffix}: distance {self.one_column.loc[name]:.4f}"
            axes.set_title(title, fontsize=9, parse_math=False)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
        return figure
