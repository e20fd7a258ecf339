"""Approximate search at recall=0.95, compared with faiss's HNSW and IVF indexes.

Each faiss index gets the smallest probe budget that reaches bpformat's recall or 0.95, whichever is lower.
"""

import functools
import math
import os

import faiss

from benchmarks import format_ratio, measure_min_seconds, print_header, print_row
from benchmarks.search import REPEATS, TABLES, K, iter_cases

REQUESTED_RECALL = 0.95
PROBE_BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def run_benchmark(context):
    print_header("Table", "bpformat's recall", "Against flat", "Against HNSW", "Against IVF")
    for case in iter_cases(context, *TABLES):
        search = functools.partial(case.dataset.search, case.query_codes, K, recall=REQUESTED_RECALL)
        recall = case.compute_recall(search()[0])
        comparisons = []
        for build_index in (build_hnsw_index, build_ivf_index):
            faiss.omp_set_num_threads(os.cpu_count())  # Only searches are timed.
            index, set_probe_budget = build_index(case.padded_stored_codes)
            faiss.omp_set_num_threads(context.threads)
            comparisons.append(compare_with_index(case, search, index, set_probe_budget, min(recall, REQUESTED_RECALL)))
        print_row(case.name, recall, format_ratio(case.measure_speedup(search)), *comparisons)


def compare_with_index(case, search, index, set_probe_budget, min_recall):
    for probe_budget in PROBE_BUDGETS:
        set_probe_budget(probe_budget)
        recall = case.compute_recall(index.search(case.padded_query_codes, K)[0])
        if recall >= min_recall:
            break
    bpformat_seconds, faiss_seconds = measure_min_seconds(
        search, lambda: index.search(case.padded_query_codes, K), repeats=REPEATS
    )
    return f"{format_ratio(faiss_seconds / bpformat_seconds)} (its recall {recall:.3f})"


def build_hnsw_index(codes):
    """Return the index and a setter for its probe budget."""
    index = faiss.IndexBinaryHNSW(8 * codes.shape[1], 32)
    index.add(codes)
    return index, functools.partial(setattr, index.hnsw, "efSearch")


def build_ivf_index(codes):
    """Return the index and a setter for its probe budget."""
    bit_count = 8 * codes.shape[1]
    index = faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(bit_count), bit_count, math.isqrt(len(codes)))
    index.train(codes)
    index.add(codes)
    return index, functools.partial(setattr, index, "nprobe")
