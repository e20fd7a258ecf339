"""Per-metric terms of an index's distances and bounds, computed at the first search with that metric."""

from typing import NamedTuple, cast

import numpy as np

from bpformat._utils.arrays import split_range
from bpformat._utils.jit import bare_kernel, inline
from bpformat._utils.parallel import map_parallel
from bpformat._utils.reference import create_reference
from bpformat.search.index import LANES, MAJORITY, Index, to_blocks
from bpformat.search.metrics import DistanceMetric, QueryBatch
from bpformat.search.simd import measure_codes


class Biases(NamedTuple):
    """The initial values of a block's distance sums: arrays of [block, lane], or one row shared by all blocks.

    Only `ercp` depends on a code's total depth, so the first three arrays are zeros for the other metrics.
    """

    codes: np.ndarray
    boxes: np.ndarray
    """The minimum bias of the codes in each box."""
    centers: np.ndarray
    balls: np.ndarray
    """The bias of a group's center, plus `max_radius`, minus the group's radius. By the triangle inequality, a query's
    distance to any code in the group is at least its distance to the center minus that radius."""
    max_radius: int


def get_biases(index: Index, metric: DistanceMetric, threads: int | None) -> Biases:
    """Return the biases of `index` for `metric`, computing them on first use."""
    if metric.name not in index.bias_cache:
        index.bias_cache[metric.name] = _compute_biases(index, metric, threads)
    return cast(Biases, index.bias_cache[metric.name])


def _compute_biases(index: Index, metric: DistanceMetric, threads: int | None) -> Biases:
    center_codes = index.boxes[:, MAJORITY].transpose(0, 2, 1).reshape(-1, metric.code_bytes)
    code_biases = box_biases = center_biases = np.zeros((1, LANES), metric.sum_dtype)
    if metric.name == "ercp":

        def sum_depths(groups: slice) -> np.ndarray:
            return metric.sum_depths(index.blocks[groups].transpose(0, 2, 1).reshape(-1, metric.code_bytes))

        group_ranges = split_range(len(index.blocks), 1 + (1 << 13) // metric.code_bytes)
        code_biases = np.concatenate(list(map_parallel(sum_depths, group_ranges, threads))).reshape(-1, LANES)
        group_minima = to_blocks(code_biases.min(axis=1))
        box_biases = np.concatenate([group_minima, to_blocks(group_minima.min(axis=1))])
        center_biases = metric.sum_depths(center_codes).reshape(-1, LANES)

    def compute_radii(groups: slice) -> np.ndarray:
        batch = metric.prepare_queries(center_codes[groups])
        sums = np.empty((groups.stop - groups.start, LANES), metric.sum_dtype)
        _measure_groups(index.blocks, code_biases, groups.start, batch, sums)
        return sums.max(axis=1) - batch.biases

    group_ranges = split_range(len(index.blocks), 1 + (1 << 19) // metric.bytes_per_query)
    radii = to_blocks(np.concatenate(list(map_parallel(compute_radii, group_ranges, threads))))
    max_radius = int(radii.max())
    ball_biases = (center_biases[: len(radii)] + max_radius - radii).astype(metric.sum_dtype)
    return Biases(code_biases, box_biases, center_biases, ball_biases, max_radius)


@bare_kernel
def _measure_groups(
    blocks: np.ndarray, biases: np.ndarray, first_group: int, batch: QueryBatch, sums: np.ndarray
) -> None:
    """Measure query `i` against the codes of group `first_group + i`."""
    reference = create_reference(batch)
    for query in range(len(sums)):
        group = first_group + query
        measure_codes((blocks, group), get_bias_row(biases, group), reference, query, (sums, query))


@inline
def get_bias_row(biases: np.ndarray, block: int) -> tuple[np.ndarray, int]:
    return biases, min(block, len(biases) - 1)
