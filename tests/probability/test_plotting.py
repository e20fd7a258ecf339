import re

import numpy as np
import pytest

from bpformat import InputError
from bpformat.probability.plotting import MAX_LINES_PER_PAGE, draw_tree_pages
from bpformat.probability.tree import ProbabilityTree


def test_draw_writes_overview_and_one_page_per_root_value(small_tree, tmp_path):
    assert small_tree.draw(tmp_path / "t.pdf") == [tmp_path / "t.pdf"]
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "t.pdf").read_bytes())) == 3
    assert [path.name for path in small_tree.draw(tmp_path / "t.png")] == ["t.png", "t-1.png", "t-2.png"]
    page = small_tree.draw(tmp_path / "t.svg")[1].read_text()
    assert "<!-- 0.75 -->" in page and "<!-- 0.25 -->" in page


def test_draw_rejects_existing_page_and_unknown_suffix(small_tree, tmp_path):
    (tmp_path / "t-2.png").write_text("existing")
    with pytest.raises(FileExistsError):
        small_tree.draw(tmp_path / "t.png")
    assert [path.name for path in tmp_path.iterdir()] == ["t-2.png"]
    with pytest.raises(InputError, match=r"\.pdf, \.png or \.svg"):
        small_tree.draw(tmp_path / "t.jpg")


def test_labels_do_not_overlap_in_a_large_tree():
    rng = np.random.default_rng(0)
    tree = ProbabilityTree.fit(np.minimum(rng.geometric(0.4, (5000, 12)), [1] + [60] * 11).astype(str))
    for figure in draw_tree_pages(tree.root, tree.columns, "Title", 5, 0.0):
        boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
        assert MAX_LINES_PER_PAGE < len(boxes) < 10 * MAX_LINES_PER_PAGE
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
