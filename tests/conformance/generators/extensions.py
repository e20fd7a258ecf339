"""The valid golden files that use an extension. See `valid.py` for the conventions."""

import math
from unittest import mock

import numpy as np
import pyarrow as pa

import bpformat as bp
from bpformat.core.blend import Blend
from spec import reference_reader
from tests.conformance.generators.dataset_config import DatasetConfig
from tests.conformance.generators.models import build_model, draw_forest
from tests.conformance.generators.valid import (
    CLASSES,
    CONTAINER_LAYOUTS,
    MIXED_FEATURES,
    NUMERIC_FEATURES,
    TEXT_TARGET,
    cycle_values,
    draw_labeled_rows,
    draw_rows,
    draw_stacked_config,
    round_to_float32,
)

# Maps a column's name to its field type, its source type and its stored values.
SOURCE_COLUMNS = {
    "byte": (["int8"], pa.int8(), [-128, 127, 0]),
    "half": (["float32"], pa.float16(), [0.5, math.nan, -65504.0]),
    "double": (["float64"], pa.float64(), [0.1, -0.0, math.nan, math.inf, -math.inf, 5e-324]),
    "string": (["text"], pa.string(), ["", " NA", "e\u0301\0"]),
    "binary": (["text"], pa.binary(2), ["ab", "é"]),
    "null": (["text"], pa.null(), []),
    "date": (["date"], pa.date64(), [-1, 19_000]),
    "time": (["time"], pa.time32("s"), [0, 86_399_000_000]),
    "duration": (["duration", "ms"], pa.duration("ms"), [-5, 10**15]),
    "price": (["float64"], pa.decimal128(9, 2), [0.1, -1234567.89]),
    "count": (["int64"], pa.decimal128(18, 0), [10**18 - 1, -7]),
    "long": (["text"], pa.decimal128(30, 5), ["1234567890123456789012345.67891", "-0.50000"]),
    "grade": (["text"], pa.dictionary(pa.int8(), pa.string(), True), ["z", "a"]),
}


def generate_lossless_case(config, stem, layouts, rows, queries, lossless_names):
    """Write archives with 16 rows per chunk, so that a small file has several chunks."""
    with mock.patch("bpformat.layouts.archive.packing.compute_chunk_rows", return_value=16):
        expected = config.generate_case(stem, layouts, rows, queries)
    return expected | describe_lossless_fields(config, rows, lossless_names)


def describe_lossless_fields(config, rows, lossless_names):
    schema = config.build_table(rows).schema
    return {
        "exact_features": {name: config.features[name] for name in config.exact_features},
        "source_types": {name: str(schema.field(name).type) for name in lossless_names},
    }


def generate_lossless(stem, rng):
    """Cover codes that follow from features of each kind, and source types of each kind."""
    cell_functions = {name: cycle_values([*values, None]) for name, (_, _, values) in SOURCE_COLUMNS.items()}
    rows = draw_labeled_rows(rng, 20, MIXED_FEATURES, key=lambda index: 900 - index * index, **cell_functions)
    rows[3] |= {"x": math.nan}
    config = DatasetConfig(
        MIXED_FEATURES,
        [draw_forest(rng, draw_rows(rng, 40, MIXED_FEATURES), 7, 4)],
        TEXT_TARGET,
        {name: field_type for name, (field_type, _, _) in SOURCE_COLUMNS.items()},
        {"key": ["int32"]},
        exact_features=list(MIXED_FEATURES),
        source_types={name: source_type for name, (_, source_type, _) in SOURCE_COLUMNS.items()},
        compress_options={"lossless": True},
    )
    queries = draw_rows(rng, 2, MIXED_FEATURES)
    return generate_lossless_case(config, stem, [*CONTAINER_LAYOUTS, "hdf5"], rows, queries, list(rows[0]))


def generate_partly_lossless(stem, rng):
    """Cover stored codes in extended chunks, and missing labels with balanced class weights."""
    rows = draw_rows(rng, 40, label=lambda _: rng.choice([*CLASSES, "low", None, None]))
    config = DatasetConfig(
        NUMERIC_FEATURES,
        [draw_forest(rng, draw_rows(rng, 40), 4, 4)],
        TEXT_TARGET,
        vote_options={"k": 5, "class_weight": "balanced"},
        exact_features=["x"],
        compress_options={"lossless": ["x"], "missing_labels": "keep"},
    )
    queries = [*draw_rows(rng, 2), next(row for row in rows if row["label"] is None)]
    return generate_lossless_case(config, stem, [*CONTAINER_LAYOUTS, "hdf5"], rows, queries, ["x"])


def generate_stacked_lossless(stem, rng):
    """Cover codes that are computed through layers."""
    config, rows = draw_stacked_config(rng), draw_labeled_rows(rng, 12)
    config.exact_features, config.compress_options = list(NUMERIC_FEATURES), {"lossless": True}
    return generate_lossless_case(config, stem, ["archive"], rows, draw_rows(rng, 1), list(rows[0]))


def generate_matrix_rule(stem, rng):
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 4)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, matrix_rule="absent_as_missing")
    queries = [{"x": None, "n": None}, {"x": 0.0, "n": 0}, {"x": 1.5, "n": None}]
    assert forest.compute_paths(queries[0]) != forest.compute_paths(queries[1])
    expected = config.generate_case(stem, ["archive", "hdf5"], draw_labeled_rows(rng, 12), queries)
    return expected | {"matrix_rule": config.matrix_rule}


def generate_float32_rule(stem, rng):
    """Cover an integer that exceeds a threshold, unless it is rounded to float32."""
    features = {"n": ["int64"]}
    rows = [{"n": 2**24 + index % 2, "label": CLASSES[index % 2]} for index in range(8)]
    forest = draw_forest(rng, [{"n": row["n"]} for row in rows], 4, 2)
    config = DatasetConfig(features, [forest], TEXT_TARGET, matrix_rule="integers_as_float32")
    assert forest.compute_paths(rows[0]) != forest.compute_paths(rows[1])
    return config.generate_case(stem, ["archive"], rows, rows[:2]) | {"matrix_rule": config.matrix_rule}


def draw_lossless_config(rng):
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 3)
    options = {"exact_features": list(NUMERIC_FEATURES), "compress_options": {"lossless": True}}
    return DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, **options)


def generate_lossless_ercp(stem, rng):
    """Cover the ERCP layout, and field metadata."""
    config, rows = draw_lossless_config(rng), draw_labeled_rows(rng, 12)
    config.field_metadata = {"x": {"unit": "\N{MICRO SIGN}m"}}
    config.vote_options = {"k": 5, "metric": "ercp", "weights": "uniform"}
    expected = generate_lossless_case(config, stem, ["archive", "ercp"], rows, draw_rows(rng, 1), list(rows[0]))
    return expected | {"field_metadata": config.field_metadata}


def generate_lossless_shards(stem, rng):
    """Cover a deletion from lossless shards of two layouts."""
    config, rows = draw_lossless_config(rng), draw_labeled_rows(rng, 12)
    stem.mkdir()
    config.write_file(stem / "a.bitpaths", rows[:6], "archive")
    config.write_file(stem / "b.bitpaths", rows[6:])
    bp.delete(stem, [7])
    rows_by_id = {row_id: row for row_id, row in enumerate(rows) if row_id != 7}
    expected = config.compute_expected([stem], rows_by_id, draw_rows(rng, 1))
    return expected | describe_lossless_fields(config, rows, list(rows[0]))


def generate_long_text(stem, rng):
    """Cover extended chunks in a dataset that is not extended. The byte limit is reduced, to keep the file small."""
    rows = draw_labeled_rows(rng, 12, note=lambda index: None if index == 3 else f"note {index} " * 9)
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 3)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, {"note": ["text"]})
    with (
        mock.patch("bpformat.core.sizes.MAX_CHUNK_COLUMN_BYTES", 500),
        mock.patch("bpformat.layouts.archive.packing.compute_rows_per_chunk", return_value=12),
    ):
        return config.generate_case(stem, ["archive"], rows, draw_rows(rng, 1)) | {"extended_chunks": True}


def generate_coded_values(stem, rng):
    """Cover the models of `values.md` that only longer columns get: predictors, keys, exceptions and low bytes."""
    rows, total = draw_labeled_rows(rng, 260), 0
    for row in rows:
        width, height, group = rng.randrange(40, 999), rng.randrange(40, 999), rng.randrange(3)
        total += rng.randrange(-9, 11)
        row |= {
            "width": width,
            "height": height,
            "area": width * height,
            "copy": width if rng.random() < 0.9 else None,
            "walk": total / 4 if rng.random() < 0.95 else math.inf,
            "square": (width // 24) ** 2,
            "sparse": rng.randrange(5000) * (rng.random() < 0.3),
            "noise": round_to_float32(rng.gauss(0, 1)) if rng.random() < 0.15 else None,
            **{f"is_{index}": int(group == index) for index in range(3)},
            "group": "abc"[group],
        }
    kept = {name: ["int32"] for name in rows[0] if name not in (*NUMERIC_FEATURES, *TEXT_TARGET)}
    config = draw_lossless_config(rng)
    config.kept = kept | {"walk": ["float64"], "noise": ["float32"], "group": ["text"]}
    expected = config.generate_case(stem, ["archive"], rows, draw_rows(rng, 1))
    return expected | describe_lossless_fields(config, rows, list(rows[0]))


def generate_polars_enum(stem, rng):
    """Cover the metadata key whose value a reader derives from the categories."""
    config, rows = (
        draw_lossless_config(rng),
        draw_labeled_rows(rng, 6, grade=cycle_values(["low", "\u00e9lev\u00e9", None])),
    )
    config.kept, config.source_types = {"grade": ["text"]}, {"grade": pa.dictionary(pa.uint8(), pa.string(), True)}
    config.field_metadata = {"grade": {"_PL_ENUM_VALUES2": "3;low7;\u00e9lev\u00e9"}}
    expected = generate_lossless_case(config, stem, ["archive"], rows, draw_rows(rng, 1), list(rows[0]))
    return expected | {"field_metadata": config.field_metadata}


def generate_missing_labels(stem, rng):
    """Cover missing labels of two targets without a lossless field."""
    targets, forest = {"cost": ["float64"], "age": ["int64"]}, draw_forest(rng, draw_rows(rng, 40), 4, 3)
    rows = draw_rows(rng, 12, cost=cycle_values([0.5, 2.25, None, 7.0]), age=cycle_values([None, 3, 40, 41, 9]))
    config = DatasetConfig(NUMERIC_FEATURES, [forest], targets, task="regression")
    config.compress_options = {"missing_labels": "keep"}
    expected = config.generate_case(stem, [*CONTAINER_LAYOUTS, "hdf5"], rows, draw_rows(rng, 1))
    return expected | {"missing_labels": True}


def generate_patched(stem, rng):
    """Cover two overlapping patches. A smaller file would be compacted at once."""
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 3)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET)
    rows, path, repeat = draw_labeled_rows(rng, 300), stem.with_suffix(".bitpaths"), 4
    config.write_file(path, [row for row in rows for _ in range(repeat)])
    for indices in (2, 5, 9), (5,):
        for index in indices:
            rows[index] |= {"label": CLASSES[CLASSES.index(rows[index]["label"]) - 1]}
        ids = [index * repeat + offset for index in indices for offset in range(repeat)]
        bp.update_rows(path, {"id": ids, "label": [rows[row_id // repeat]["label"] for row_id in ids]})
    rows_by_id = {index * repeat: row for index, row in enumerate(rows)}
    return config.compute_expected([path], rows_by_id, [rows[5]], repeat) | {"patches": 2}


def generate_blend_case(config, stem, layouts, rows, rng, classes):
    """Store a blend of random numbers, and add the reference reader's predictions to the expected results."""
    output_count, queries = sum(map(len, classes)) or len(config.targets), draw_rows(rng, 3)

    def draw_array(count, low, high):
        return np.array([rng.randint(8 * low, 8 * high) / 8 for _ in range(count)])

    leaf_count = int(build_model(config.features, config.forests, "").forest.is_leaf.sum())
    scores = draw_array(output_count * leaf_count, -1, 1).reshape(output_count, -1).astype(np.float16) / 3
    offsets = draw_array(output_count, -2, 0), draw_array(output_count, 1, 3)
    blend = Blend(classes, *offsets, scores, (1, 7), draw_array(6, -1, 2))
    config.compress_options = {"predictor": "blend"}

    def select_model(sample, training_config, model, threads):
        return training_config, model.forest, blend, {}

    with mock.patch("bpformat.training.tuning.search.select_model", select_model):
        expected = config.generate_case(stem, layouts, rows, queries)
    dataset = reference_reader.read(stem.with_name(expected["files"][0]))
    for query in expected["queries"]:
        code = dataset.encode(query["row"])
        query["blend"] = [{"prediction": prediction} for prediction in dataset.predict(code)]
        for vote, probabilities in zip(
            query["blend"], dataset.compute_probabilities(code) if classes else (), strict=False
        ):
            vote["shares"] = [probability for _, probability in sorted(probabilities.items())]
    return expected


def generate_blend(stem, rng):
    config = DatasetConfig(NUMERIC_FEATURES, [draw_forest(rng, draw_rows(rng, 40), 4, 3)], TEXT_TARGET)
    config.vote_options |= {"class_weight": "balanced"}
    classes = [[CLASSES[1], "absent", CLASSES[0]]]
    return generate_blend_case(config, stem, [*CONTAINER_LAYOUTS, "hdf5"], draw_labeled_rows(rng, 20), rng, classes)


def generate_blend_regression(stem, rng):
    targets, forest = {"cost": ["float64"], "age": ["int64"]}, draw_forest(rng, draw_rows(rng, 40), 4, 3)
    rows = draw_rows(rng, 12, cost=lambda _: rng.randint(0, 99) / 4, age=lambda _: rng.randint(0, 99))
    config = DatasetConfig(NUMERIC_FEATURES, [forest], targets, task="regression")
    return generate_blend_case(config, stem, ["archive"], rows, rng, [])


# The keys are frozen, like those of `valid.CASES`.
EXTENSION_CASES = {
    "lossless": generate_lossless,
    "partly_lossless": generate_partly_lossless,
    "stacked_lossless": generate_stacked_lossless,
    "matrix_rule": generate_matrix_rule,
    "float32_rule": generate_float32_rule,
    "lossless_ercp": generate_lossless_ercp,
    "lossless_shards": generate_lossless_shards,
    "long_text": generate_long_text,
    "coded_values": generate_coded_values,
    "polars_enum": generate_polars_enum,
    "missing_labels": generate_missing_labels,
    "patched": generate_patched,
    "blend": generate_blend,
    "blend_regression": generate_blend_regression,
}
