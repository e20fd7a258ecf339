"""Comparison of a sample with a table: distances between frequencies, and copied rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bpformat.probability.domain import ColumnDomain
from bpformat.probability.encoding import EncodedChunk, encode_columns, unify_dictionaries
from bpformat.probability.holdout import ComparedColumn, measure_holdout
from bpformat.probability.intervals import IntervalDomain
from bpformat.probability.records import compute_row_keys
from bpformat.probability.report import Report
from bpformat.tables.arrays import from_numpy, get_null_mask, get_values
from bpformat.tables.field import Field
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.typing import IntArray, TableLike

MAX_PAIRS = 2000
"""The maximum number of column pairs to measure. A larger set is sampled with a fixed seed."""


def build_report(
    tree_domains: Sequence[ColumnDomain], table: TableLike, sample: TableLike, holdout: TableLike | None
) -> Report:
    """Compare `sample` with `table` in the columns, types and bins of a tree, and with `holdout` if there is one."""
    names = [domain.name for domain in tree_domains]
    sources = [table, sample] if holdout is None else [table, sample, holdout]
    encoded_tables = []
    for source in sources:
        with open_resolved_table(source) as resolved:
            encoded_tables.append(encode_columns(resolved, names))
    row_counts = [len(source_codes[0]) for _, source_codes in encoded_tables]
    table_size, sample_size = row_counts[:2]

    # Encode all with common domains. Each array of codes has the table's rows, the sample's, then the holdout's.
    domains, codes, compared_columns = [], [], []
    for level, tree_domain in enumerate(tree_domains):
        chunks = [
            (source_domains[level].values, source_codes[level]) for source_domains, source_codes in encoded_tables
        ]
        cast_chunks = [(tree_domain.cast_values(values), indices) for values, indices in chunks]
        domain, level_codes = unify_dictionaries(tree_domain.field, cast_chunks)
        domains.append(replace(tree_domain, values=domain.values))
        codes.append(level_codes[: table_size + sample_size])
        if holdout is not None:
            domain, level_codes = _encode_unbinned_values(tree_domain, chunks) or (domain, level_codes)
            compared_columns.append(ComparedColumn(level_codes, domain.numeric_code_count))

    def count_combinations(levels: Sequence[int], prefix_size: int = sample_size) -> tuple[IntArray, IntArray]:
        """Count each combination of values on `levels`, in the table and in the first `prefix_size` sampled rows."""
        keys, key_bound = compute_row_keys(
            [codes[level][: table_size + prefix_size] for level in levels], [len(domains[level]) for level in levels]
        )
        return np.bincount(keys[:table_size], minlength=key_bound), np.bincount(keys[table_size:], minlength=key_bound)

    def compute_distance(levels: Sequence[int], prefix_size: int = sample_size) -> float:
        table_counts, sample_counts = count_combinations(levels, prefix_size)
        return float(np.abs(table_counts / table_size - sample_counts / prefix_size).sum() / 2)

    def compute_frequencies(level: int) -> pd.DataFrame:
        domain = domains[level]
        frame = pd.DataFrame(
            {
                "table": np.bincount(codes[level][:table_size], minlength=len(domain)) / table_size,
                "sample": np.bincount(codes[level][table_size:], minlength=len(domain)) / sample_size,
            }
        )
        return frame.set_axis(pd.Index(domain.python_values, dtype=object))[frame.any(axis=1).to_numpy()]

    levels = range(len(domains))
    table_counts, sample_counts = count_combinations(levels)
    pair_distances = {(names[a], names[b]): compute_distance([a, b]) for a, b in _select_pairs(len(domains))}
    prefix_sizes = np.unique(np.geomspace(min(10, sample_size), sample_size, 9).round().astype(int)).tolist()
    prefix_distances = [np.mean([compute_distance([level], size) for level in levels]) for size in prefix_sizes]
    return Report(
        table_rows=table_size,
        sample_rows=sample_size,
        one_column=pd.Series([compute_distance([level]) for level in levels], names),
        two_column=pd.Series(pair_distances, dtype=float),
        copied=float(sample_counts[table_counts == 1].sum() / sample_size),
        frequencies={names[level]: compute_frequencies(level) for level in levels},
        convergence=pd.Series(prefix_distances, prefix_sizes),
        **({} if holdout is None else measure_holdout(compared_columns, row_counts)._asdict()),
    )


def _encode_unbinned_values(
    domain: ColumnDomain, chunks: Sequence[EncodedChunk]
) -> tuple[ColumnDomain, IntArray] | None:
    """Encode the values of a binned column, or return None if it is not binned or any table has only its intervals."""
    if not isinstance(domain, IntervalDomain) or any(domain.parse_intervals(values) for values, _ in chunks):
        return None
    numbers = [(domain.parse_numbers(values), indices) for values, indices in chunks]
    floats = [
        (from_numpy(get_values(array).astype(float), get_null_mask(array)), indices) for array, indices in numbers
    ]
    return unify_dictionaries(Field(domain.name, "float64"), floats)


def _select_pairs(column_count: int) -> list[tuple[int, int]]:
    if math.comb(column_count, 2) <= MAX_PAIRS:
        return list(itertools.combinations(range(column_count), 2))
    rng = np.random.default_rng(0)
    pairs: set[tuple[int, int]] = set()
    while len(pairs) < MAX_PAIRS:
        first, second = sorted(rng.choice(column_count, 2, replace=False).tolist())
        pairs.add((first, second))
    return sorted(pairs)
