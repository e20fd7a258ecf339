"""The configuration of a golden dataset. The library writes its files, and the oracle computes its expected results."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

import bpformat as bp
from tests.conformance.arrow_conversion import build_table, cast_exactly
from tests.conformance.generators.models import build_model
from tests.conformance.generators.oracle import METRICS, compute_row_weights, compute_vote
from tests.conformance.golden_files import to_json_cell

SUFFIXES = {"mapped": ".bitpaths", "archive": ".archive.bitpaths", "hdf5": ".h5", "ercp": ".ercp.h5"}


@dataclass
class DatasetConfig:
    features: dict
    """The type of each column, as a field record without its name. `targets`, `kept` and `id` have the same form."""
    forests: list
    """The oracles of the layers, then that of the top forest."""
    targets: dict = field(default_factory=dict)
    kept: dict = field(default_factory=dict)
    id: dict = field(default_factory=dict)
    task: str | None = "classification"
    vote_options: dict = field(default_factory=lambda: {"k": 5})
    imported_model: object = None
    """A third-party model to store instead of one built from `forests`."""

    dropped: dict = field(default_factory=dict)
    has_summaries: bool = False
    """The files of release 1.0 have no column summaries, and must still be reproducible."""

    exact_features: list = field(default_factory=list)
    source_types: dict = field(default_factory=dict)
    """The Arrow type of each column that is passed in another type than its field's."""
    field_metadata: dict = field(default_factory=dict)
    compress_options: dict = field(default_factory=dict)
    matrix_rule: str = ""

    def build_table(self, rows):
        table = build_table(rows, self.dropped | self.features | self.targets | self.kept | self.id)
        for name, source_type in self.source_types.items():
            column = cast_exactly(table[name].combine_chunks(), source_type)
            table = table.set_column(table.column_names.index(name), name, column)
        for name, metadata in self.field_metadata.items():
            table = table.set_column(
                table.column_names.index(name), table.field(name).with_metadata(metadata), table[name]
            )
        return table

    def write_file(self, path, rows, layout="mapped"):
        roles = {"target": list(self.targets) or None, "id": next(iter(self.id), None), "keep": list(self.kept)}
        forest = self.imported_model or build_model(self.features, self.forests, self.matrix_rule)
        options = {"task": self.task, "forest": forest, "layout": layout, "threads": 1} | self.compress_options
        omit_summaries = mock.patch("bpformat.training.pipeline.summarize_columns", return_value=())
        with nullcontext() if self.has_summaries else omit_summaries:
            table = self.build_table(rows)
            bp.compress(table, path, drop=list(self.dropped), **roles, **options, **self.vote_options).close()

    def generate_case(self, stem, layouts, rows, queries, repeat=1):
        """Write one file per layout, with each row stored `repeat` times, and return the expected results."""
        paths = [stem.with_name(stem.name + SUFFIXES[layout]) for layout in layouts]
        for path, layout in zip(paths, layouts, strict=True):
            self.write_file(path, [row for row in rows for _ in range(repeat)], layout)
        ids = [row[name] for row in rows for name in self.id] or range(0, len(rows) * repeat, repeat)
        expected = self.compute_expected(paths, dict(zip(ids, rows, strict=True)), queries, repeat)
        if "ercp" in layouts:
            expected["ercp"] = [self.forests[-1].compute_ercp_columns(self.apply_layers(row)) for row in rows]
        return expected

    def apply_layers(self, row):
        """Return the inputs of the top forest."""
        cells = {name: row[name] for name in self.features}
        for layer in self.forests[:-1]:
            cells = layer.transform_row(cells)
        return cells

    def compute_expected(self, paths, rows_by_id, queries, repeat=1):
        """Return the JSON document of a case whose live rows are `rows_by_id`."""
        forest, stored_columns = self.forests[-1], [*self.targets, *self.kept, *self.exact_features]
        return {
            "files": [path.name for path in paths],
            **{name: getattr(self, name) for name in ("features", "targets", "kept", "task")},
            "id": next(iter(self.id.values()), ["int64"]),
            "repeat": repeat,
            "rows": [
                [
                    row_id,
                    forest.compute_hex_code(self.apply_layers(row)),
                    *(to_json_cell(row[name]) for name in stored_columns),
                ]
                for row_id, row in rows_by_id.items()
            ],
            "queries": [self.compute_query_results(query, rows_by_id, repeat) for query in queries],
        }

    def compute_query_results(self, query, rows_by_id, repeat):
        """Return the expected results of `query`: a row, or a pair of a row and its cells after normalization."""
        row, normalized_cells = query if isinstance(query, tuple) else (query, {})
        forest, cells, options = self.forests[-1], self.apply_layers(row | normalized_cells), self.vote_options
        ids = [row_id + offset if offset else row_id for row_id in rows_by_id for offset in range(repeat)]
        label_columns = [
            [stored[name] for stored in rows_by_id.values() for _ in range(repeat)] for name in self.targets
        ]
        query_paths = forest.compute_paths(cells)
        stored_paths = [forest.compute_paths(self.apply_layers(stored)) for stored in rows_by_id.values()]
        labeled_rows = [
            index for index in range(len(ids)) if all(labels[index] is not None for labels in label_columns)
        ]
        label_columns = [[labels[index] for index in labeled_rows] for labels in label_columns]
        results = {"row": {name: row[name] for name in self.features}, "code": forest.compute_hex_code(cells)}
        for metric in METRICS:
            distances = []
            for paths in stored_paths:
                distances += [forest.compute_distance(query_paths, paths, metric)] * repeat
            nearest = sorted(range(len(ids)), key=distances.__getitem__)[: options["k"]]
            results[metric] = {
                "distances": [distances[index] for index in nearest],
                "ids": [ids[index] for index in nearest],
            }
            for weights in ("uniform", "distance"):
                row_weights = compute_row_weights([distances[index] for index in labeled_rows], options["k"], weights)
                results[metric][weights] = [
                    compute_vote(row_weights, labels, self.task, options.get("class_weight"))
                    for labels in label_columns
                ]
        results["default"] = [options.get("metric", "hamming"), options.get("weights", "uniform")]
        return results
