"""The search kernel: for each query, find every slot that is no farther than its k-th nearest row.

First, each query probes the groups with the nearest centers and boxes, which brings its distance limit close to the
final value. Then the batch sweeps the index region by region. A query prunes each region and group whose bounding box
or bounding ball lies beyond its limit. The remaining queries scan each block together, while it is in the CPU's cache.
If nothing is pruned, the sweep is a brute-force scan.
"""

from bpformat._utils.jit import bare_kernel
from bpformat._utils.reference import create_reference
from bpformat.search.scan.arguments import (
    DISTANCE_SHIFT,
    FIELD_MASK,
    QUERY_SHIFT,
    Scan,
)
from bpformat.search.scan.probe import probe_groups
from bpformat.search.scan.sweep import sweep_regions


@bare_kernel
def search_batch(arguments: Scan) -> int:
    """Probe and sweep, then compact the workspace's keys to the hits within the final limits and return their count."""
    scan = create_reference(arguments)
    workspace, limits = scan.workspace, scan.state.limits
    workspace.key_count[0] = 0
    for query in range(len(limits)):
        probe_groups(scan, query)
    sweep_regions(scan, scan.planes)
    keys, kept_count = workspace.keys, 0
    for index in range(min(workspace.key_count[0], len(keys))):
        key = keys[kept_count] = keys[index]
        kept_count += key >> DISTANCE_SHIFT & FIELD_MASK <= limits[key >> QUERY_SHIFT]
    return kept_count
