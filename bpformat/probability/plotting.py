"""Diagrams of a tree: levels run from left to right, and each path occupies one line of the page."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from bpformat._utils.plotting import FILL_COLOR, MUTED_COLOR, PRIMARY_COLOR, create_figure, draw_text, truncate_text
from bpformat.errors import emit_notice
from bpformat.probability.domain import format_value
from bpformat.probability.nodes import Node
from bpformat.probability.outline import Branch, iter_best_first
from bpformat.typing import ColumnName

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LINES_PER_PAGE = 40
MAX_PAGES = 100
_COLLAPSED_MARKER = "\N{BLACK RIGHT-POINTING SMALL TRIANGLE}"
_LEGEND = (
    f"Edges: conditional probability. Thickness: fraction of this page's rows. {_COLLAPSED_MARKER} collapsed subtree."
)
_LINE_INCHES, _CHARACTER_INCHES, _EDGE_INCHES, _MARGIN_INCHES = 0.26, 0.08, 0.95, 0.35


class _OmittedBranches(Branch):
    """A placeholder for the branches of a node that a page omits."""


def draw_tree_pages(
    root: Node, column_names: Sequence[ColumnName], title: str, depth: int, min_probability: float
) -> "list[Figure]":
    """Draw an overview, then one page for each value of the first column."""
    overview = Branch(root)
    _expand_to_page_size(overview, depth, min_probability)
    figures = [_draw_page(overview, "all rows", column_names, title)]
    value_count = sum(probability >= min_probability for probability in root.probabilities)
    if value_count > MAX_PAGES:
        emit_notice(
            f"Pages are drawn for only the {MAX_PAGES} most probable of the {value_count:,} values of {root.column!r}."
        )
    for rank in range(min(value_count, MAX_PAGES)):
        branch = overview.create_child(rank)
        _expand_to_page_size(branch, depth, min_probability)
        label = format_value(branch.value)
        heading = f"{truncate_text(branch.column)} = {truncate_text(label, 60)}: {branch.probability:.3g} of all rows"
        figures.append(_draw_page(branch, truncate_text(label), column_names, heading))
    return figures


def _expand_to_page_size(root: Branch, depth: int, min_probability: float) -> None:
    """Add the most probable descendants of `root` that fit on a page."""
    line_count = 1
    for parent, child in iter_best_first(root, depth, min_probability):
        # A child reuses the line of its parent or of the placeholder, which needs a new line if siblings remain.
        needs_new_line = len(parent.children) + 1 < len(parent.subtree or ())
        if line_count + needs_new_line <= MAX_LINES_PER_PAGE:
            line_count += needs_new_line
            parent.children.append(child)


def _iter_preorder(root: Branch) -> Iterator[Branch]:
    stack = [root]
    while stack:
        yield (branch := stack.pop())
        stack.extend(reversed(branch.children))


def _draw_page(root: Branch, root_label: str, column_names: Sequence[ColumnName], title: str) -> "Figure":
    labels = _label_branches(root) | {root: root_label}
    y = _compute_y_positions(root)
    figure = create_figure(1, 1)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.axis("off")

    # For each depth, the x coordinates at which its labels start and at which its edges diverge.
    label_x, fork_x, next_x = {}, {}, _MARGIN_INCHES
    for depth in range(root.depth, max(branch.depth for branch in labels) + 1):
        heading = truncate_text(column_names[depth - 1]) if depth else ""
        draw_text(axes, next_x, 2.3 * _LINE_INCHES, heading, fontsize=9, weight="bold", color=PRIMARY_COLOR)
        max_length = max(len(label) for branch, label in labels.items() if branch.depth == depth)
        label_x[depth] = next_x
        fork_x[depth] = next_x + _CHARACTER_INCHES * max(max_length, len(heading) - 8) + 0.25
        next_x = fork_x[depth] + _EDGE_INCHES

    def draw_edge(xs: list[float], ys: list[float], branch: Branch, color: str) -> None:
        line_width = 0.6 + 3.5 * branch.path_probability / root.path_probability
        axes.plot(xs, ys, color=color, linewidth=line_width, solid_capstyle="butt")

    box = {"boxstyle": "round,pad=0.25", "facecolor": FILL_COLOR, "edgecolor": PRIMARY_COLOR, "linewidth": 0.6}
    for branch, label in labels.items():
        start, fork = label_x[branch.depth], fork_x[branch.depth]
        if isinstance(branch, _OmittedBranches):
            draw_text(axes, start, y[branch], label, fontsize=8, zorder=3, color=MUTED_COLOR, style="italic")
        else:
            draw_text(axes, start, y[branch], label, fontsize=8, zorder=3, bbox=box)
        if branch.children:
            draw_edge([start, fork], [y[branch]] * 2, branch, PRIMARY_COLOR)
        for child in branch.children:
            end = label_x[child.depth] - 0.04
            color = MUTED_COLOR if isinstance(child, _OmittedBranches) else PRIMARY_COLOR
            draw_edge([fork, fork + 0.25, end], [y[branch], y[child], y[child]], child, color)
            draw_text(axes, end - 0.06, y[child] - 0.09, f"{child.probability:.3g}", fontsize=7, ha="right")

    width, height = max(next_x, 2 * _MARGIN_INCHES + 0.1 * len(title), 6), max(y.values()) + 2.5 * _LINE_INCHES
    draw_text(axes, _MARGIN_INCHES, _LINE_INCHES, title, fontsize=11, weight="bold")
    draw_text(axes, _MARGIN_INCHES, height - _LINE_INCHES, _LEGEND, fontsize=7, color=MUTED_COLOR)
    figure.set_size_inches(width, height)
    axes.set(xlim=(0, width), ylim=(height, 0))
    return figure


def _label_branches(root: Branch) -> dict[Branch, str]:
    """Append a placeholder wherever children are omitted, and return the label of every branch."""
    labels = {}
    for branch in list(_iter_preorder(root)):
        suffix = f" {_COLLAPSED_MARKER}" if branch.is_collapsed else ""
        labels[branch] = truncate_text(format_value(branch.value)) + suffix
        omitted_count, probability = branch.summarize_omitted_children()
        if omitted_count:
            placeholder = _OmittedBranches(
                subtree=None,
                probability=probability,
                path_probability=branch.path_probability * probability,
                depth=branch.depth + 1,
            )
            branch.children.append(placeholder)
            labels[placeholder] = f"{omitted_count:,} more"
    return labels


def _compute_y_positions(root: Branch) -> dict[Branch, float]:
    """Return inches from the top of the page. Each leaf has one line, and a parent is centered on its children."""
    branches = list(_iter_preorder(root))
    leaves = [branch for branch in branches if not branch.children]
    y = {branch: (line + 3.5) * _LINE_INCHES for line, branch in enumerate(leaves)}
    for branch in reversed(branches):
        if branch.children:
            y[branch] = (y[branch.children[0]] + y[branch.children[-1]]) / 2
    return y
