import weakref

import numpy as np
import pytest

from bpformat.search import planes
from bpformat.search.index_builder import build_index
from bpformat.search.metrics import DistanceMetric
from bpformat.search.neighbors import Neighbors, list_nearest, list_with_ties
from bpformat.search.planes import load_planes
from bpformat.search.recall import calibrate_probe_budget
from bpformat.search.scan.arguments import ProbeBudget
from bpformat.search.searcher import UNLIMITED_K, Searcher, SearchScope
from bpformat.search.voting import sum_votes
from tests.search import oracle

METRICS = ["hamming", "leaf", "ercp"]


def create_leaf_depth_function(tree_count, depth):
    """Model trees in which a path ends after two consecutive right branches."""

    def compute_leaf_depths(codes):
        bits = oracle.unpack_paths(codes, tree_count, depth)
        ends = np.concatenate([bits[..., :1] * 0, bits[..., :-1] & bits[..., 1:]], axis=2)
        ends[..., -1] = 1
        return (ends.argmax(axis=2) + 1).astype(np.uint8)

    return compute_leaf_depths


def generate_clustered_codes(rng, row_count, tree_count, depth, noise=0.05, cluster_count=20):
    centers = rng.random((cluster_count, tree_count, depth)) < 0.4
    bits = centers[rng.integers(cluster_count, size=row_count)] ^ (rng.random((row_count, tree_count, depth)) < noise)
    ends = create_leaf_depth_function(tree_count, depth)(np.packbits(bits.reshape(row_count, -1), axis=1))
    return np.packbits((bits | (np.arange(depth) >= ends[..., None])).reshape(row_count, -1), axis=1)


def build_searcher(stored, tree_count, depth, metric="hamming", boundaries=(), where=None, threads=1):
    scopes = []
    for start, stop in zip([0, *boundaries], [*boundaries, len(stored)], strict=True):
        index = build_index(stored[start:stop])
        slot_rows = index.slot_rows if where is None else index.slot_rows.filter_rows(where[start:stop])
        scopes.append(SearchScope(index, slot_rows, start))
    return Searcher(
        scopes, DistanceMetric(metric, tree_count, depth, create_leaf_depth_function(tree_count, depth)), threads
    )


def search_nearest(searcher, queries, k, **options):
    neighbors = Neighbors.concatenate(searcher.search(queries, list_nearest, min(k, searcher.row_count), **options))
    return neighbors.distances.reshape(len(queries), -1), neighbors.rows.reshape(len(queries), -1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("seed", range(25))
def test_neighbors_and_votes_match_oracle(seed, metric):
    rng = np.random.default_rng(seed)
    tree_count, depth = rng.choice([1, 3, 17, 50]), rng.choice([1, 2, 3, 5, 8, 8, 13, 64])
    row_count, k = rng.choice([2, 63, 64, 65, 700, 5000 if depth < 64 else 300]), rng.choice([1, 3, 10, 200])
    codes = generate_clustered_codes(
        rng, row_count + 13, int(tree_count), int(depth), noise=rng.choice([0.001, 0.05, 0.5])
    )
    queries, stored = codes[:13], codes[13:]
    where = rng.random(row_count) < rng.choice([0.02, 0.5, 1])
    where[-1] = True
    boundaries = np.unique(rng.integers(1, row_count, rng.integers(3)))
    searcher = build_searcher(stored, int(tree_count), int(depth), metric, boundaries, where, threads=1 + seed % 3)
    distances = oracle.compute_distances(
        queries, stored, tree_count, depth, metric, create_leaf_depth_function(tree_count, depth)
    )
    np.testing.assert_array_equal(search_nearest(searcher, queries, k), oracle.find_nearest(distances, k, where))

    radius = int(np.median(distances))
    radius_neighbors = Neighbors.concatenate(searcher.search(queries, list_with_ties, UNLIMITED_K, radius))
    sorted_distances, rows = oracle.find_nearest(distances, row_count, where)
    np.testing.assert_array_equal(radius_neighbors.rows, rows[sorted_distances <= radius])
    np.testing.assert_array_equal(radius_neighbors.lengths, (sorted_distances <= radius).sum(axis=1))

    weights, classes = ["uniform", "distance"][seed % 2], rng.integers(3, size=(row_count, 1), dtype=np.int32)
    vote_fractions = oracle.compute_vote_fractions(distances[:, where], k, weights)
    for labels, width, expected in [
        (classes, 3, vote_fractions @ np.eye(3)[classes[where, 0]]),
        (classes * 1.5, 1, vote_fractions @ classes[where] * 1.5),
    ]:
        scope_labels = np.split(labels, boundaries)
        reduce = lambda hits, scope_labels=scope_labels, width=width: sum_votes(hits, scope_labels, width, weights)  # noqa: E731
        sums = np.concatenate(list(searcher.search(queries, reduce, min(k, searcher.row_count))))
        np.testing.assert_allclose(sums[:, :-1] / sums[:, -1:], expected, atol=1e-12)


@pytest.mark.parametrize("metric", ["hamming", "leaf"])
def test_last_bit_affects_distance_at_every_width(metric):
    for width in range(1, 261):
        stored = np.zeros((2, width), np.uint8)
        stored[0, -1] = 1
        distances, rows = search_nearest(build_searcher(stored, width, 8, metric), stored[1:], 2)
        assert (distances.tolist(), rows.tolist()) == ([[0, 1]], [[1, 0]])


def test_padding_bits_are_ignored():
    stored = np.array([[0, 0], [255, 128]], np.uint8)
    assert search_nearest(build_searcher(stored, 3, 3), np.array([[0, 127]], np.uint8), 2)[0].tolist() == [[0, 9]]


def test_distances_above_uint16_are_exact():
    stored = np.repeat(np.array([[0], [255], [15]], np.uint8), 9000, axis=1)
    assert search_nearest(build_searcher(stored, 9000, 8), stored[:1], 3)[0].tolist() == [[0, 36000, 72000]]


@pytest.fixture(scope="module")
def large_index():
    """An index with more than 64 regions, so that the region boxes span two blocks."""
    rng = np.random.default_rng(0)
    centers = rng.integers(256, size=(3000, 8), dtype=np.uint8)
    noise = np.bitwise_and.reduce(rng.integers(256, size=(4, 300_200, 8), dtype=np.uint8))
    codes = centers[rng.integers(3000, size=len(noise))] ^ noise
    queries, stored = codes[:200], codes[200:]
    return queries, stored, build_searcher(stored, 8, 8)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_index_is_exact_with_regions_split_across_threads(large_index, threads, monkeypatch):
    monkeypatch.setattr("bpformat.search.searcher._MIN_BYTES_PER_THREAD", 1)
    queries, stored, searcher = large_index
    assert searcher.scopes[0].index.region_count > 64
    distances = np.bitwise_count(queries[:6].view(np.uint64) ^ stored.view(np.uint64).T)
    for k in (10, 5000):
        neighbors = search_nearest(Searcher(searcher.scopes, searcher.metric, threads), queries[:6], k)
        np.testing.assert_array_equal(neighbors, oracle.find_nearest(distances, k))


def test_calibrated_budget_reaches_recall_on_new_queries(large_index):
    queries, _, searcher = large_index
    budget = calibrate_probe_budget(searcher, 10, 0.8)
    assert not budget.is_exact
    kth_distances = search_nearest(searcher, queries, 10)[0][:, -1:]
    distances, _ = search_nearest(searcher, queries, 10, probe_budget=budget)
    assert 0.8 <= (distances <= kth_distances).mean() < 1


def test_index_does_not_depend_on_thread_count(large_index):
    _, stored, _ = large_index
    serial_index, parallel_index = build_index(stored[:80_000], 1), build_index(stored[:80_000], 3)
    np.testing.assert_array_equal(serial_index.blocks, parallel_index.blocks)
    np.testing.assert_array_equal(serial_index.take_row_codes(slice(None)), stored[:80_000])


@pytest.mark.parametrize(
    ("tree_count", "depth", "noise"),
    [(50, 8, 0.03), (50, 8, 0.5), (7, 3, 0.1), (1, 1, 0.5), (150, 8, 0.5), (400, 8, 0.5)],
)
def test_bit_planes_match_oracle(tree_count, depth, noise):
    """The two longest codes have limits, then distances to the center, that are too large for the planes."""
    rng = np.random.default_rng(tree_count)
    bits = (rng.random((8, tree_count * depth)) < 0.5)[rng.integers(8, size=4400)]
    codes = np.packbits(bits ^ (rng.random(bits.shape) < noise), axis=1)
    queries, stored, where = codes[:40], codes[40:], rng.random(4360) < 0.7
    queries[0] = ~stored[0]
    searcher = build_searcher(stored, tree_count, depth, where=where)
    distances = oracle.compute_distances(queries, stored, tree_count, depth)
    for k in (1, 10, 700):
        np.testing.assert_array_equal(search_nearest(searcher, queries, k), oracle.find_nearest(distances, k, where))
    assert bool(load_planes(searcher.scopes[0].index, 1).blocks.size) == (tree_count < 400)


def test_planes_of_all_indexes_fit_in_the_cache(monkeypatch):
    monkeypatch.setattr("bpformat.search.planes._cache", weakref.WeakKeyDictionary())
    monkeypatch.setattr("bpformat.search.planes._MAX_CACHE_BYTES", 80_000)
    codes = np.random.default_rng(0).integers(256, size=(1000, 50), dtype=np.uint8)
    first_index, second_index = build_index(codes), build_index(codes)
    assert load_planes(first_index, 1).blocks.size
    assert not load_planes(second_index, 1).blocks.size
    del first_index
    assert load_planes(build_index(codes), 1).blocks.size


def test_large_index_gets_planes_only_after_enough_scans(monkeypatch):
    monkeypatch.setattr("bpformat.search.searcher._MAX_SMALL_BYTES", 0)
    codes = np.random.default_rng(0).integers(256, size=(3000, 20), dtype=np.uint8)
    searcher, expected = build_searcher(codes[40:], 20, 8), oracle.compute_distances(codes[:40], codes[40:], 20, 8)
    for has_planes in (False, False, True):
        np.testing.assert_array_equal(search_nearest(searcher, codes[:40], 10), oracle.find_nearest(expected, 10))
        assert (searcher.scopes[0].index in planes._cache) == has_planes


def test_planes_do_not_change_an_approximate_search(large_index):
    queries, stored, _ = large_index
    searcher, budget = build_searcher(stored[:30_000], 8, 8), ProbeBudget(2, 3, is_exact=False)
    without_planes = search_nearest(searcher, queries[:10], 10, probe_budget=budget)
    with_planes = search_nearest(searcher, queries, 10, probe_budget=budget)
    np.testing.assert_array_equal(np.array(with_planes)[:, :10], without_planes)


@pytest.mark.parametrize("distinct_count", [120, 8000])
def test_duplicate_rows_do_not_inflate_the_calibrated_recall(large_index, distinct_count):
    queries, stored, _ = large_index
    searcher = build_searcher(stored[:distinct_count].repeat(12, axis=0), 8, 8)
    distances, _ = search_nearest(searcher, queries, 10, probe_budget=calibrate_probe_budget(searcher, 10, 0.9))
    assert (distances <= search_nearest(searcher, queries, 10)[0][:, -1:]).mean() >= 0.87
