"""Exact search, compared with faiss: held-out queries, k=10."""

import functools
import statistics

import faiss
import numpy as np

import bpformat as bp
from benchmarks import format_ratio, measure_min_seconds, print_header, print_row
from bpformat.typing import METRICS

TABLES = ("covertype", "ijcnn1", "adult", "electricity", "kddcup99_10pct")
OTHER_TABLES = ("connect_4", "diamonds", "higgs", "cifar100_hog", "fashion_mnist_2_4", "higgs_10k")
MAX_QUERY_COUNT = 2000
MAX_SINGLE_QUERY_COUNT = 200
K = 10
REPEATS = 10


class SearchCase:
    """A compressed table, held-out queries, and a faiss flat index of the same codes."""

    def __init__(self, context, name, table, queries):
        self.name = name
        self.queries = queries
        self.dataset = bp.compress(table, context.temporary_directory / name, target="target", threads=context.threads)
        self.query_codes = self.dataset.encode(queries)
        stored_codes = self.dataset.codes()
        padding = choose_padding(stored_codes[:20_000], self.query_codes[:100])
        self.padded_query_codes = pad_codes(self.query_codes, padding)
        self.padded_stored_codes = pad_codes(stored_codes, padding)
        self.flat_index = build_flat_index(self.padded_stored_codes)
        self.exact_distances = self.dataset.search(self.query_codes, K)[0]
        assert (self.exact_distances[:100] == self.flat_index.search(self.padded_query_codes[:100], K)[0]).all()

    def measure_seconds_per_query(self, *searches):
        """Return the time of the flat index in a batch, then of each function, which must run all the queries."""
        # faiss takes the same time for every query, so a large table needs fewer.
        codes = self.padded_query_codes[: max(64, 3 * 10**7 // len(self.padded_stored_codes))]
        faiss_seconds, *seconds = measure_min_seconds(
            lambda: self.flat_index.search(codes, K), *searches, repeats=REPEATS
        )
        return faiss_seconds / len(codes), *(value / len(self.query_codes) for value in seconds)

    def measure_speedup(self, search):
        faiss_seconds, seconds = self.measure_seconds_per_query(search)
        return faiss_seconds / seconds

    def compute_recall(self, distances):
        return ((distances >= 0) & (distances <= self.exact_distances[:, -1:])).mean()


def pad_codes(codes, byte_count):
    return np.pad(codes, [(0, 0), (0, byte_count)])


def build_flat_index(codes):
    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(codes)
    return index


def choose_padding(stored_codes, query_codes):
    """Return the number of zero bytes with which faiss is faster: none, or up to a multiple of 64."""

    def measure_seconds(padding):
        index, queries = build_flat_index(pad_codes(stored_codes, padding)), pad_codes(query_codes, padding)
        return measure_min_seconds(lambda: index.search(queries, K))

    return min(0, -stored_codes.shape[1] % 64, key=measure_seconds)


def iter_cases(context, *default_names):
    for name, table in context.iter_tables(*default_names):
        is_query = np.random.default_rng(0).permutation(len(table)) < min(MAX_QUERY_COUNT, len(table) // 5)
        yield SearchCase(context, name, table[~is_query], table[is_query].sample(frac=1, random_state=0))


def run_benchmark(context):
    faiss.omp_set_num_threads(context.threads)
    cases = list(iter_cases(context, *TABLES))
    print_header(
        "Table", "Rows", "faiss flat, µs", "Batch", "One at a time", "leaf, time", "ercp, time", "Bytes per row"
    )
    speedups = [report_exact_search(case) for case in cases]
    print_row("Geometric mean", "", "", format_ratio(statistics.geometric_mean(speedups)))
    for case in () if context.requested_tables else iter_cases(context, *OTHER_TABLES):
        report_exact_search(case)

    print_header("Against faiss flat at k=10", "k=1000", "Filter keeps 1%", "Filter keeps 99%", "predict")
    for case in cases:
        print_row(case.name, *map(format_ratio, measure_query_variants(case)))


def report_exact_search(case):
    """Print the table row of `case`, and return its batch speedup."""
    dataset, codes = case.dataset, case.query_codes
    faiss_seconds, hamming_seconds, *other_metric_seconds = case.measure_seconds_per_query(
        *(functools.partial(dataset.search, codes, K, metric=metric) for metric in METRICS)
    )
    query_indices = range(min(MAX_SINGLE_QUERY_COUNT, len(codes)))
    single_seconds, faiss_single_seconds = measure_min_seconds(
        lambda: [dataset.search(codes[index : index + 1], K) for index in query_indices],
        lambda: [case.flat_index.search(case.padded_query_codes[index : index + 1], K) for index in query_indices],
    )
    batch_speedup = faiss_seconds / hamming_seconds
    component_sizes = dataset.info()["parts"]
    print_row(
        case.name,
        f"{len(dataset):,}",
        f"{1e6 * faiss_seconds:,.0f}",
        format_ratio(batch_speedup),
        format_ratio(faiss_single_seconds / single_seconds),
        *(format_ratio(seconds / hamming_seconds) for seconds in other_metric_seconds),
        (component_sizes["codes"] + component_sizes["index"]) / len(dataset),
    )
    return batch_speedup


def measure_query_variants(case):
    """Yield the speedups for k=1000, for filters that keep 1% and 99% of the rows, and for `predict`."""
    dataset, codes = case.dataset, case.query_codes
    uniform_draws = np.random.default_rng(1).random(len(dataset))
    yield case.measure_speedup(lambda: dataset.search(codes, 1000))
    for mask in (uniform_draws < 0.01, uniform_draws < 0.99):
        yield case.measure_speedup(functools.partial(dataset.search, codes, K, where=mask))
    yield case.measure_speedup(lambda: dataset.predict(case.queries))
