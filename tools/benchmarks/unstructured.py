"""Codes without cluster structure: a forest over 400 random binary columns, 1M rows.

To restrict both libraries to AVX2, set
NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+popcnt,+bmi FAISS_SIMD_LEVEL=AVX2.
"""

import faiss
import numpy as np
import pandas as pd

from benchmarks import format_ratio, measure_min_seconds, print_header, print_row
from benchmarks.search import K, SearchCase

ROW_COUNT = 1_000_000
COLUMN_COUNT = 400
QUERY_COUNT = 512


def run_benchmark(context):
    faiss.omp_set_num_threads(context.threads)
    bits = np.random.default_rng(0).integers(2, size=(ROW_COUNT + QUERY_COUNT, COLUMN_COUNT + 1), dtype=np.uint8)
    table = pd.DataFrame(bits, columns=[*(f"bit{index}" for index in range(COLUMN_COUNT)), "target"])
    case = SearchCase(context, "random_bits", table[:ROW_COUNT], table[ROW_COUNT:])
    print_header("Queries per call", "bpformat, billion pairs per second", "faiss", "Speedup")
    for query_count in (QUERY_COUNT, 1):
        bpformat_seconds, faiss_seconds = measure_min_seconds(
            lambda count=query_count: case.dataset.search(case.query_codes[:count], K),
            lambda count=query_count: case.flat_index.search(case.padded_query_codes[:count], K),
            repeats=3 if query_count > 1 else 30,
        )
        billion_pairs = query_count * ROW_COUNT / 1e9
        speedup = format_ratio(faiss_seconds / bpformat_seconds)
        print_row(query_count, billion_pairs / bpformat_seconds, billion_pairs / faiss_seconds, speedup)
