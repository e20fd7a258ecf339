"""Outlines: the most probable branches of a tree, and their conversion to text and to a graph."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bpformat._utils.optional import import_extra
from bpformat.errors import InputError
from bpformat.probability.domain import format_value
from bpformat.probability.nodes import Node
from bpformat.typing import ColumnName

if TYPE_CHECKING:
    import networkx as nx

MAX_GRAPH_NODES = 250_000


@dataclass(eq=False)
class Branch:
    """One value in an outline. `children` holds the branches of `subtree` that the outline includes."""

    subtree: Node | None
    column: ColumnName | None = None
    value: object = None
    probability: float = 1.0
    """The probability conditional on the parent's path."""
    path_probability: float = 1.0
    depth: int = 0
    children: "list[Branch]" = field(default_factory=list)

    @property
    def is_collapsed(self) -> bool:
        """Whether the outline omits the entire subtree."""
        return self.subtree is not None and not self.children

    def summarize_omitted_children(self) -> tuple[int, float]:
        """Return the number and the total probability of the omitted siblings of `children`."""
        if self.subtree is None or not self.children:
            return 0, 0.0
        probabilities = self.subtree.probabilities[len(self.children) :]
        return len(probabilities), sum(probabilities)

    def create_child(self, rank: int) -> "Branch":
        """Create a branch of `subtree`, without adding it to `children`."""
        node = self.subtree
        assert node is not None
        probability = node.probabilities[rank]
        path_probability = self.path_probability * probability
        return Branch(
            node.get_subtree(rank), node.column, node.get_value(rank), probability, path_probability, self.depth + 1
        )


def iter_best_first(root: Branch, depth: int | None, min_probability: float) -> Iterator[tuple[Branch, Branch]]:
    """Yield `(parent, child)` within the limits: the children of `root`, then others by decreasing path probability.

    The caller accepts a child by appending it to `parent.children`. Otherwise, its subtree and its later siblings
    are pruned.
    """
    if depth is not None and depth < 1:
        raise InputError(f"depth must be >= 1, got {depth}.")
    if not 0 <= min_probability <= 1:
        raise InputError(f"min_probability must be from 0 to 1, got {min_probability}.")
    heap: list[tuple[bool, float, int, Branch, Branch]] = []
    tiebreaker = itertools.count()

    def push_next_child(parent: Branch) -> None:
        if parent.subtree is None or len(parent.children) == len(parent.subtree) or parent.depth == depth:
            return
        child = parent.create_child(len(parent.children))
        if child.path_probability >= min_probability:
            heapq.heappush(heap, (parent is not root, -child.path_probability, next(tiebreaker), parent, child))

    push_next_child(root)
    while heap:
        *_, parent, child = heapq.heappop(heap)
        yield parent, child
        if parent.children and parent.children[-1] is child:
            push_next_child(parent)
            push_next_child(child)


def format_outline(root_node: Node, depth: int | None, min_probability: float, limit: int) -> list[str]:
    """Return one line for each of the `limit` most probable branches. An ellipsis marks omitted branches."""
    root = Branch(root_node)
    for parent, child in itertools.islice(iter_best_first(root, depth, min_probability), max(limit, 0)):
        parent.children.append(child)
    lines: list[str] = []
    stack: list[Branch | str] = [root]
    while stack:
        branch = stack.pop()
        if isinstance(branch, str):
            lines.append(branch)
            continue
        if branch is not root:
            indent, suffix = "  " * (branch.depth - 1), " ..." if branch.is_collapsed else ""
            lines.append(f"{indent}{branch.column} = {format_value(branch.value)}  {branch.probability:.6g}{suffix}")
        omitted_count, omitted_probability = branch.summarize_omitted_children()
        if omitted_count:
            stack.append(f"{'  ' * branch.depth}... {omitted_count:,} more  {omitted_probability:.6g}")
        stack.extend(reversed(branch.children))
    return lines


def build_graph(root_node: Node, depth: int | None, min_probability: float) -> "nx.DiGraph":
    graph, root = import_extra("networkx", "plot").DiGraph(), Branch(root_node)
    graph.add_node(0, depth=0, probability=1.0)
    node_ids = {root: 0}
    for parent, child in iter_best_first(root, depth, min_probability):
        if len(node_ids) == MAX_GRAPH_NODES:
            raise InputError(f"The graph would exceed {MAX_GRAPH_NODES:,} nodes; pass depth or min_probability.")
        parent.children.append(child)
        child_id = node_ids[child] = len(node_ids)
        graph.add_node(
            child_id, column=child.column, value=child.value, depth=child.depth, probability=child.path_probability
        )
        graph.add_edge(node_ids[parent], child_id, probability=child.probability)
    return graph
