"""The table that `predict` writes, one batch at a time."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from bpformat.cli import arguments
from bpformat.cli.query_batches import iter_query_batches, plan_query, select_query_options, slice_columns
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError
from bpformat.query.engine import QueryEngine
from bpformat.query.precedents import (
    build_prediction_frame,
    list_target_prefixes,
)
from bpformat.query.queries import Queries
from bpformat.tables.arrays import decode_array, from_strings, to_arrow
from bpformat.tables.frames import Column, build_frame, concatenate_frames, make_names_unique
from bpformat.tables.io.delimited_writer import Frame
from bpformat.typing import ValueArray


def iter_predictions(engine: QueryEngine, options: Namespace) -> Iterator[Frame]:
    if options.quantiles and not options.table:
        raise InputError("--quantiles needs a TABLE of query rows.")
    plan, label_encoder = plan_query(engine, options, is_vote=True), engine.backend.label_encoder
    prediction_plan = engine.plan_prediction(
        options.predictor, is_leave_one_out=not options.table, **select_query_options(engine, options)
    )
    levels = np.array([arguments.parse_number(text) for text in arguments.split_commas(options.quantiles)])
    prefixes = list_target_prefixes(engine.metadata)

    # Naming tens of thousands of classes for each batch would take longer than the search.
    class_pairs = (
        zip(prefixes, label_encoder.class_arrays, strict=True) if options.proba and label_encoder.classes else ()
    )
    proba_names = [f"{prefix}proba_{name}" for prefix, classes in class_pairs for name in classes]
    quantile_names = [f"{prefix}quantile_{level:g}" for prefix in prefixes for level in levels]

    def iter_optional_columns(queries: Queries, vote_sums: np.ndarray) -> Iterator[Column]:
        if options.proba:
            yield from zip(proba_names, np.hstack(label_encoder.decode_probabilities(vote_sums)).T, strict=True)
        if len(levels):
            quantiles = engine.compute_quantiles(plan, queries, levels).reshape(len(queries), len(quantile_names))
            yield from zip(quantile_names, quantiles.T, strict=True)
        if options.explain:
            from bpformat.query.decoding import format_code_rules

            yield (
                "rule",
                np.array(format_code_rules(engine.metadata, queries.codes, " and ", queries.feature_matrix), object),
            )

    for queries, leading_columns, _ in iter_query_batches(engine, plan, options):
        for query_range in engine.split_vote_batches(len(queries)):
            vote_sums = engine.sum_votes(prediction_plan, queries[query_range])
            yield _join_columns(
                engine.metadata,
                slice_columns(leading_columns, query_range),
                label_encoder.decode_predictions(vote_sums),
                list(iter_optional_columns(queries[query_range], vote_sums)),
            )


def _join_columns(
    metadata: DatasetMetadata, leading: list[Column], predictions: list[ValueArray], trailing: list[Column]
) -> Frame:
    """Return an Arrow table unless a column needs a pandas dtype, because importing pandas is slow."""
    is_numeric = [isinstance(values, np.ndarray) and values.dtype.kind in "biuf" for values in predictions]
    if leading[1:] or not all(
        numeric or field.type == "text" for numeric, field in zip(is_numeric, metadata.targets, strict=True)
    ):
        row_count = len(predictions[0])
        prediction_frame = build_prediction_frame(metadata, predictions)
        return concatenate_frames(build_frame(leading, row_count), prediction_frame, build_frame(trailing, row_count))
    prediction_names = [f"{prefix}prediction" for prefix in list_target_prefixes(metadata)]
    names, columns = zip(*leading, *zip(prediction_names, predictions, strict=True), *trailing, strict=True)
    arrays = [
        from_strings(values.tolist()) if values.dtype == object else decode_array(to_arrow(values))
        for values in columns
    ]
    return pa.Table.from_arrays(arrays, make_names_unique(names))
