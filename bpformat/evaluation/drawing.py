"""The plot of score against code size."""

from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpformat._utils.plotting import ACCENT_COLOR, PRIMARY_COLOR, create_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

# The label, color and line style of each uncompressed method.
_REFERENCE_LINES = {"knn": ("raw KNN", ACCENT_COLOR, "--"), "forest": ("forest", "#3a9a5c", "-.")}


def plot(curve: pd.DataFrame, methods: pd.DataFrame | None = None) -> "Figure":
    """Plot the score against the number of bits per row.

    Parameters
    ----------
    curve : DataFrame
        The result of `score_by_size`.
    methods : DataFrame, optional
        The result of `evaluate`. Its "knn" and "forest" scores are drawn as horizontal lines.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.

    Raises
    ------
    MissingExtraError
        If matplotlib is not installed.

    Examples
    --------
    >>> import bpformat as bp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> from bpformat.evaluation import score_by_size
    >>> from bpformat.evaluation.drawing import plot
    >>> curve = score_by_size(X, target=y, ratios=[1, 4], folds=3)
    >>> plot(curve, bp.evaluate(X, target=y, folds=3, methods="knn")).savefig("curve.png")
    """
    figure = create_figure(6.4, 4.2, "constrained")
    axes = figure.add_subplot(ylabel=curve.attrs.get("scoring", "score"))
    draw_curve(axes, curve, methods)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def draw_curve(axes: "Axes", curve: pd.DataFrame, methods: pd.DataFrame | None) -> None:
    """Draw the content of `plot` on existing axes."""
    bits, score, std = curve["bits"], curve["score"], curve["std"].fillna(0)
    axes.plot(bits, score, "o-", color=PRIMARY_COLOR, markersize=4, label="Bitpaths \N{PLUS-MINUS SIGN} std")
    axes.fill_between(bits, score - std, score + std, color=PRIMARY_COLOR, alpha=0.15, linewidth=0)
    for method, (label, color, line_style) in _REFERENCE_LINES.items():
        if methods is not None and method in methods.index:
            axes.axhline(methods["score"][method], color=color, linestyle=line_style, label=label)
    axes.set(xscale="log", xlabel="bits per row")
    raw_bits = bits.iloc[0] * curve["paper_ratio"].iloc[0]

    def convert_scale(values: ArrayLike) -> ArrayLike:
        """Convert bits to ratios, or ratios to bits."""
        return raw_bits / (np.asarray(values) + 1e-9)  # matplotlib also evaluates this at 0.

    ratio_axes = axes.secondary_xaxis("top", (convert_scale, convert_scale))
    ratio_axes.set_xlabel("the paper's ratio")
    for axis in (axes.xaxis, ratio_axes.xaxis):
        cast("LogLocator", axis.get_major_locator()).set_params(subs=(1, 3))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
