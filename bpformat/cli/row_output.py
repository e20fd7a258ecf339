"""The tables of stored rows that `neighbors`, `decode` and `export` write, one batch at a time."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from bpformat._utils.arrays import split_range
from bpformat._utils.progress import track_progress
from bpformat.cli import arguments
from bpformat.cli.query_batches import iter_query_batches, plan_query
from bpformat.cli.query_output import open_engine, write_output
from bpformat.errors import InputError, emit_notice
from bpformat.query import decoding
from bpformat.query.engine import QueryEngine
from bpformat.query.export import Export
from bpformat.query.precedents import (
    PrecedentDetails,
    iter_precedents,
    list_neighbors,
)
from bpformat.query.results import resolve_ids
from bpformat.search.neighbors import Neighbors
from bpformat.tables.frames import build_frame, concatenate_frames
from bpformat.tables.io.writers import ARROW_SUFFIXES, write_batches

type Frames = Iterator[pd.DataFrame]


def iter_neighbors(engine: QueryEngine, options: Namespace) -> Frames:
    if not options.table and (options.radius is not None or options.ties == "all"):
        raise InputError("--radius and --ties need a TABLE of query rows.")
    is_vote = bool(options.table) and options.radius is None
    plan = plan_query(engine, options, is_vote)
    vote_plan = plan_query(engine, options, is_vote=True) if options.with_prediction and not is_vote else plan
    batches: Iterable[tuple[Neighbors, np.ndarray | None]]
    for queries, leading_columns, leading_bytes in iter_query_batches(engine, plan, options):
        if is_vote:
            batches = engine.iter_voters(plan, queries, options.ties == "all")
        elif options.radius is None:
            batches = [(engine.find_nearest(plan, queries), None)]
        else:
            batches = ((neighbors, None) for neighbors in engine.iter_within(plan, queries, options.radius))
        details = PrecedentDetails.create(engine, vote_plan, queries, options.with_prediction, options.with_conditions)
        leading_frame, query_offset = build_frame(leading_columns, len(queries)), 0
        for neighbors, weights in batches:
            neighbor_table = list_neighbors(neighbors, weights, query_offset)
            for frame in iter_precedents(engine.row_reader, neighbor_table, details, leading_bytes):
                yield concatenate_frames(leading_frame.take(frame.pop("row").to_numpy()), frame)
            query_offset += len(neighbors.lengths)


def iter_decoded_rows(engine: QueryEngine, options: Namespace) -> Frames:
    row_reader, fields, model = engine.row_reader, engine.metadata.fields, engine.metadata.model
    batches = row_reader.iter_batches()
    if options.ids or not row_reader.row_count:
        row_indices = resolve_ids(row_reader, pa.array(arguments.split_commas(options.ids), pa.string()))
        batches = row_reader.iter_row_batches(row_indices)
    chunk_rows, exact_positions = decoding.compute_decode_rows(model), set(engine.metadata.exact_features.values())
    chunks = (batch[row_range] for batch in batches for row_range in split_range(len(batch), chunk_rows) or [slice(0)])
    with track_progress("Decoding", None if options.ids else row_reader.row_count) as advance:
        for chunk in chunks:
            columns = dict(enumerate(chunk.columns))
            exact_columns = {position: columns.pop(position) for position in exact_positions}
            ids, *stored = (fields[position].to_pandas(column) for position, column in columns.items())
            if options.bounds:
                yield _format_bounds(decoding.build_bounds_frame(model, chunk.codes, ids.array, row_reader.threads))
            elif options.explain:
                rules = decoding.format_code_rules(engine.metadata, chunk.codes, " and ")
                yield concatenate_frames(ids.to_frame(), pd.DataFrame({"rule": rules}))
            else:
                [features] = decoding.decode_features(row_reader, chunk.codes, exact_columns)
                ids = ids.rename("id_") if ids.name in features else ids  # A feature must keep its name.
                frame = concatenate_frames(ids.to_frame(), features, *(column.to_frame() for column in stored))
                frame.attrs = features.attrs
                yield frame
            advance(len(chunk))


def _format_bounds(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert object columns to text, because a file's column has one type."""
    frame["categories"] = frame["categories"].map(lambda values: "|".join(map(str, values)), na_action="ignore")
    return frame.astype(
        {name: "string" for name in ("column", "low", "high", "categories") if frame[name].dtype == object}
    )


def write_export(options: Namespace) -> None:
    with open_engine(options) as engine:
        export = Export(
            engine,
            arguments.expand_columns(options.columns, [field.name for field in engine.metadata.fields]) or None,
            pa.array(arguments.split_commas(options.ids), pa.string()) if options.ids else None,
            options.where,
            options.with_ids,
        )
        lossy_count = len(set(engine.metadata.model.schema.names) - {field.name for field in engine.metadata.fields})
        if lossy_count and not options.columns:
            emit_notice(f"The output omits {lossy_count} features that are not stored exactly; decode estimates them.")
        if Path(options.output or "").suffix.lower() in ARROW_SUFFIXES:
            write_batches(export.to_reader(), options.output, overwrite=options.overwrite)
        else:
            write_output(export.iter_frames(), options)
