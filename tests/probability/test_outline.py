import pytest


def test_text_shows_each_branch_and_marks_omissions(small_tree):
    assert str(small_tree).splitlines() == [
        "Exact probability tree: 5 rows, 2 columns",
        "a = $x  0.8",
        "  b = 1  0.75",
        "  b = (missing)  0.25",
        "a = y$_$  0.2",
        "  b = 2  1",
    ]
    assert small_tree.text(depth=1).splitlines()[1:] == ["a = $x  0.8 ...", "a = y$_$  0.2 ..."]
    assert small_tree.text(min_probability=0.5).splitlines()[2:] == [
        "  b = 1  0.75",
        "  ... 1 more  0.25",
        "... 1 more  0.2",
    ]


def test_graph_edges_have_conditional_probabilities(small_tree):
    graph = small_tree.to_networkx()
    edges = {graph.nodes[child]["value"]: probability for _, child, probability in graph.edges(data="probability")}
    assert edges == {"$x": 0.8, "y$_$": 0.2, 1: 0.75, None: 0.25, 2: 1.0}
    assert sum(node["probability"] for node in graph.nodes.values() if node["depth"] == 2) == pytest.approx(1)
