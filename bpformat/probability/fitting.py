"""Construction of a probability tree from a table."""

from collections.abc import Sequence

import numpy as np

from bpformat._utils.validation import to_list, validate_integer
from bpformat.errors import InputError
from bpformat.probability.backoff import BackoffDistribution
from bpformat.probability.binning import Bins, coarsen_domains
from bpformat.probability.encoding import encode_columns
from bpformat.probability.exact import ExactDistribution, is_within_size_limit
from bpformat.probability.ordering import select_level_order
from bpformat.probability.records import count_records
from bpformat.probability.serialization import TreeContent
from bpformat.tables.io.resolve import open_resolved_table
from bpformat.typing import ColumnName, TableLike


def fit_tree(table: TableLike, columns: Sequence[ColumnName] | None, bins: Bins, min_count: int) -> TreeContent:
    """Implement `ProbabilityTree.fit`."""
    min_count = validate_integer("min_count", min_count, 1)
    with open_resolved_table(table) as source:
        domains, codes = encode_columns(source, source.data_names if columns is None else to_list(columns))
    if (row_count := len(codes[0])) < min_count:
        raise InputError(f"min_count is {min_count:,}, but the table has only {row_count:,} rows; decrease it.")
    source_cardinalities = [len(domain) for domain in domains]
    records, counts = count_records(codes, source_cardinalities)
    domains, records, counts = coarsen_domains(source, domains, records, counts, bins, min_count)
    if min_count > 1:
        order = list(range(len(domains)))
        if columns is None:
            order = select_level_order(domains, records, counts, source_cardinalities)
        domains = [domains[index] for index in order]
        distribution = BackoffDistribution.fit(records[order], counts, domains, min_count)
        return TreeContent(domains, distribution, min_count, np.argsort(order).tolist())
    if not is_within_size_limit(len(counts), [len(domain) for domain in domains]):
        raise InputError(
            f"{len(counts):,} distinct rows of {len(domains):,} columns exceed the size limit of an exact tree; "
            "select fewer columns, or pass bins or min_count."
        )
    return TreeContent(domains, ExactDistribution(records, counts), min_count, range(len(domains)))
