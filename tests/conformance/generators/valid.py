"""The valid golden files. Each generator writes files whose paths start with `stem`, and returns the expected results.

The output depends on the order of the draws from `rng`, so do not reorder them.
"""

import itertools
import struct
from collections import Counter
from unittest import mock

import bpformat as bp
from bpformat.container import create_container
from bpformat.layouts.classifier import StoredClassifier, write_classifier
from bpformat.shards.manifest import create_manifest, read_manifest
from bpformat.tables.field import Field
from spec.reference_reader.container import Container
from tests.conformance.arrow_conversion import build_table
from tests.conformance.generators.container_edits import edit_container, flip_bit
from tests.conformance.generators.dataset_config import SUFFIXES, DatasetConfig
from tests.conformance.generators.models import (
    CATEGORIES,
    build_layer,
    build_model,
    convert_lightgbm_booster,
    draw_forest,
)
from tests.conformance.generators.oracle import Node, OracleForest

NUMERIC_FEATURES = {"x": ["float64"], "n": ["int32"]}
MIXED_FEATURES = NUMERIC_FEATURES | {
    "colour": ["text"],
    "flag": ["bool"],
    "at": ["timestamp", "ns", "UTC"],
    "serial": ["uint64"],
}
TEXT_TARGET = {"label": ["text"]}
CLASSES = ["Top", "low", "mid"]
CONTAINER_LAYOUTS = ["mapped", "archive"]


def draw_rows(rng, row_count, features=NUMERIC_FEATURES, **extra_columns):
    """Draw rows with 10% missing features. `extra_columns` maps names to functions of the row index."""
    samplers = {
        "x": lambda: round(rng.gauss(0, 1), 2),
        "n": lambda: rng.randrange(-3, 9),
        "colour": lambda: rng.choice(CATEGORIES),
        "flag": lambda: rng.random() < 0.5,
        # Adjacent values of these two columns round to the same float64.
        "at": lambda: 1_700_000_000_000_000_000 + rng.randrange(9),
        "serial": lambda: 2**64 - 1 - rng.randrange(9),
    }
    return [
        {name: None if rng.random() < 0.1 else samplers[name]() for name in features}
        | {name: make_cell(index) for name, make_cell in extra_columns.items()}
        for index in range(row_count)
    ]


def draw_labeled_rows(rng, row_count, features=NUMERIC_FEATURES, **extra_columns):
    return draw_rows(rng, row_count, features, label=lambda _: rng.choice([*CLASSES, "low"]), **extra_columns)


def build_tiny_dataset():
    """Return the config and the rows of `spec/example.md`."""
    first = Node("size", 2.5, False, (Node(), Node("colour", {"red"}, False, (Node(), Node()))))
    second = Node("colour", {"green", "red"}, True, (Node("size", 1.5, False, (Node(), Node())), Node()))
    cells = [(1.0, "blue", "no"), (4.0, "red", "yes"), (2.0, "blue", "no"), (3.0, "red", "yes")]
    rows = [dict(zip(["size", "colour", "label"], row, strict=True)) for row in cells]
    features = {"size": ["float64"], "colour": ["text"]}
    return DatasetConfig(features, [OracleForest([first, second], 2)], TEXT_TARGET, vote_options={"k": 3}), rows


def generate_tiny(stem, rng):
    config, rows = build_tiny_dataset()
    queries = [{"size": 3.5, "colour": "green"}, {"size": None, "colour": None}]
    return config.generate_case(stem, CONTAINER_LAYOUTS, rows, queries)


def generate_unusual(stem, rng):
    """Cover valid structures that bpformat never writes, or leaves only after a crash."""
    (config, rows), path = build_tiny_dataset(), stem.with_suffix(".bitpaths")
    config.write_file(path, rows)
    container = Container(path.read_bytes())
    changes = dict.fromkeys(("later", "description.later", "segments.0.later", "segments.0.labels.0.later"), "ignored")
    changes |= {"segments.0.index.version": 2, "segments.0.index.boxes": b"of another form"}
    changes |= {"forest": container.read_section(container.manifest["forest"])}
    data = edit_container(container.data, changes, block_bits=6, writer_flags=1)
    path.write_bytes(flip_bit(data, 20) + b"a tail, after a torn record A")
    return config.compute_expected([path], dict(enumerate(rows)), rows[:1])


def generate_mixed(stem, rng):
    rows, queries = draw_labeled_rows(rng, 40, MIXED_FEATURES), draw_rows(rng, 4, MIXED_FEATURES)
    forest = draw_forest(rng, draw_rows(rng, 40, MIXED_FEATURES), 7, 5)
    forest.roots.append(Node())
    category_by_cell = {"purple": None, " red  ": "red", "e\u0301te\u0301": "été"}
    queries += [(rows[0] | {"colour": cell}, {"colour": category}) for cell, category in category_by_cell.items()]
    config = DatasetConfig(MIXED_FEATURES, [forest], TEXT_TARGET)
    return config.generate_case(stem, [*CONTAINER_LAYOUTS, "hdf5"], rows, [*queries, rows[1]])


def generate_summaries(stem, rng):
    rows = draw_labeled_rows(rng, 30, MIXED_FEATURES, secret=str, note=str)
    forest, text = draw_forest(rng, draw_rows(rng, 40, MIXED_FEATURES), 7, 5), ["text"]
    config = DatasetConfig(
        MIXED_FEATURES, [forest], TEXT_TARGET, {"note": text}, dropped={"secret": text}, has_summaries=True
    )
    features = [[name, "feature", sum(row[name] is None for row in rows)] for name in MIXED_FEATURES]
    return config.generate_case(stem, CONTAINER_LAYOUTS, rows, draw_rows(rng, 1, MIXED_FEATURES)) | {
        "columns": [*features, ["label", "target", None], ["secret", "dropped", None], ["note", "kept", None]],
        "class_counts": [sorted(Counter(row["label"] for row in rows).items())],
    }


def generate_partial(stem, rng):
    """Cover summaries of only the first rows, as a file that was merged from shards has."""
    rows, forest = draw_labeled_rows(rng, 40), draw_forest(rng, draw_rows(rng, 40), 4, 3)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, has_summaries=True)
    shard_paths = [stem.with_suffix(f".{index}") for index in range(2)]
    for shard_path, shard_rows in zip(shard_paths, (rows[:30], rows[30:]), strict=True):
        config.write_file(shard_path, shard_rows)
    paths = [stem.with_suffix(".bitpaths"), stem.with_suffix(".archive.bitpaths")]
    for path, layout in zip(paths, ("mapped", "archive"), strict=True):
        bp.convert(shard_paths, path, layout=layout).close()
    for shard_path in shard_paths:
        shard_path.unlink()
    return config.compute_expected(paths, dict(enumerate(rows)), draw_rows(rng, 1)) | {"partial": 30}


def generate_optional_keys(stem, rng):
    """Cover `unsampled_missing`, a `full` segment, and the summaries and array sizes of an HDF5 file."""
    rows = [{"x": index / 3 - 2, "n": index - 3, "label": CLASSES[index % 3]} for index in range(12)]
    rows[-1]["n"] = None
    config = DatasetConfig(NUMERIC_FEATURES, [draw_forest(rng, draw_rows(rng, 40), 4, 3)], TEXT_TARGET)
    config.has_summaries = True
    paths = [stem.with_name(stem.name + SUFFIXES[layout]) for layout in (*CONTAINER_LAYOUTS, "hdf5")]
    with mock.patch("bpformat.core.sizes.MAX_SEGMENT_COLUMN_BYTES", 150):
        config.write_file(paths[0], rows[:-1])
        bp.append(paths[0], config.build_table(rows[-1:]))
    for path in paths[1:]:
        bp.convert(paths[0], path).close()
    return config.compute_expected(paths, dict(enumerate(rows)), draw_rows(rng, 1)) | {"unsampled_missing": [1]}


def generate_unlabeled(stem, rng):
    """Cover fewer rows than k, and the maximum depth."""
    forest = draw_forest(rng, draw_rows(rng, 20), 2, 3)
    config = DatasetConfig(NUMERIC_FEATURES, [OracleForest(forest.roots, 64)], task=None)
    return config.generate_case(stem, CONTAINER_LAYOUTS, draw_rows(rng, 3), draw_rows(rng, 2))


def generate_changed(stem, rng):
    """Cover two segments with deletions in both, jumps in the ids, and a column with a promoted type."""
    path, rows = stem.with_suffix(".bitpaths"), draw_labeled_rows(rng, 170, count=lambda index: index % 7)
    vote_options = {"k": 5, "class_weight": "balanced"}
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 4)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, {"count": ["int8"]}, vote_options=vote_options)
    config.write_file(path, rows[:160])
    bp.delete(path, [0, 50, 51, 159])
    bp.compact(path)
    rows[165] |= {"count": 300, "label": "new"}
    config.kept = {"count": ["int16"]}
    bp.append(path, config.build_table(rows[160:]))
    bp.delete(path, [7, 100, 169])
    live_rows = {row_id: row for row_id, row in enumerate(rows) if row_id not in (0, 50, 51, 159, 7, 100, 169)}
    archive_path = stem.with_suffix(".archive.bitpaths")
    bp.convert(path, archive_path).close()
    return config.compute_expected([path, archive_path], live_rows, [*draw_rows(rng, 2), rows[165], rows[7]])


def generate_keyed(stem, rng):
    """Cover stored boxes and an id lookup, which need this many rows."""
    keys = rng.sample(range(16**3), 1030)
    rows = draw_rows(rng, 1030, label=lambda _: rng.randrange(-1, 2), key=lambda index: f"{keys[index]:x}")
    vote_options = {"k": 6, "class_weight": {-1: 2.5, 1: 0.5}}
    forest = draw_forest(rng, draw_rows(rng, 60), 6, 4)
    config = DatasetConfig(
        NUMERIC_FEATURES, [forest], {"label": ["int64"]}, id={"key": ["text"]}, vote_options=vote_options
    )
    return config.generate_case(stem, CONTAINER_LAYOUTS, rows, draw_rows(rng, 3))


def generate_chunks(stem, rng):
    """Cover a second chunk with new codes, which decode only with the model state after the first chunk."""
    rows = draw_rows(rng, 300, label=lambda index: index % 5 < 2)
    config = DatasetConfig(NUMERIC_FEATURES, [draw_forest(rng, draw_rows(rng, 40), 3, 3)], {"label": ["bool"]})
    return config.generate_case(stem, ["archive"], rows, rows[-1:], repeat=225)


def generate_imported(stem, rng):
    """Cover a LightGBM model, which has splits on sets and its own node numbers."""
    import lightgbm
    import numpy as np

    features = {name: MIXED_FEATURES[name] for name in ("x", "n", "colour")}
    rows = draw_rows(rng, 200, features)
    for row in rows:
        row["label"] = CLASSES[(row["colour"] in ("blue", "red")) + ((row["x"] or 0) + (row["n"] or 0) / 9 > 0.5)]
    frame = build_table(rows, features | TEXT_TARGET).to_pandas().astype({"colour": "category"})
    parameters = {"num_leaves": 5, "min_child_samples": 5, "min_data_per_group": 5, "max_cat_to_onehot": 1}
    model = lightgbm.LGBMClassifier(n_estimators=2, **parameters, n_jobs=1, verbose=-1)
    forest = convert_lightgbm_booster(model.fit(frame[list(features)], frame["label"]).booster_)
    leaf_indices = [[root.find_leaf(row).number - len(root.list_leaves()) + 1 for root in forest.roots] for row in rows]
    assert np.array_equal(leaf_indices, model.predict(frame[list(features)], pred_leaf=True))
    config = DatasetConfig(features, [forest], TEXT_TARGET, imported_model=model)
    return config.generate_case(stem, [*CONTAINER_LAYOUTS, "ercp"], rows[:30], rows[30:34])


def round_to_float32(value):
    return struct.unpack("<f", struct.pack("<f", value))[0]


def generate_regression(stem, rng):
    targets = {"gain": ["float32"], "price": ["int64"], "sold": ["bool"]}
    rows = draw_rows(
        rng,
        40,
        gain=lambda _: round_to_float32(rng.gauss(0, 3)),
        price=lambda _: rng.randrange(10**6),
        sold=lambda index: index % 3 == 0,
    )
    vote_options = {"k": 4, "metric": "ercp", "weights": "distance"}
    forest = draw_forest(rng, draw_rows(rng, 40), 5, 4)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], targets, task="regression", vote_options=vote_options)
    return config.generate_case(stem, CONTAINER_LAYOUTS, rows, draw_rows(rng, 4))


def cycle_values(values):
    """Return a function of the row index that cycles through `values`."""
    return lambda index: values[index % len(values)]


def generate_types(stem, rng):
    """Cover a kept column of every type, with extreme and missing values, and two classification targets."""
    values_by_type = {(f"int{bits}",): [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0] for bits in (8, 16, 32, 64)}
    values_by_type |= {(f"uint{bits}",): [0, 2**bits - 1, 1] for bits in (8, 16, 32, 64)}
    values_by_type |= {
        ("bool",): [True, False],
        ("float32",): [round_to_float32(value) for value in (0.1, -0.0, 3.4e38, 1e-45)],
        ("float64",): [0.1, -0.0, 1.7976931348623157e308, 5e-324],
        ("text",): ["", "é\0𝄞", "NA"],
        ("date",): [-1, 19_000],
        ("time",): [0, 86_399_999_999],
        ("timestamp", "s"): [-1, 1_700_000_000],
        ("timestamp", "ms", "+01:00"): [1, 1_700_000_000_001],
        ("timestamp", "ns", "Europe/Brussels"): [-1, 1_700_000_000_000_000_001],
        ("duration", "us"): [-5, 10**15],
    }
    kept = {" ".join(field_type[:2]): list(field_type) for field_type in values_by_type}
    rows = draw_rows(
        rng,
        10,
        day=lambda index: 19_000 - index % 3,
        grade=lambda index: index % 2 - 0.5,
        key=lambda index: 2**64 - 1 - index * index,
        **{name: cycle_values([*values_by_type[tuple(field_type)], None]) for name, field_type in kept.items()},
    )
    forest = draw_forest(rng, draw_rows(rng, 20), 3, 3)
    targets = {"day": ["date"], "grade": ["float64"]}
    config = DatasetConfig(NUMERIC_FEATURES, [forest], targets, kept, {"key": ["uint64"]})
    return config.generate_case(stem, [*CONTAINER_LAYOUTS, "hdf5"], rows, draw_rows(rng, 2))


def draw_stacked_config(rng, **top_options):
    """Draw a leaf-index layer, a class-probability layer, and a forest over its outputs and one table column."""
    rows, forests = draw_rows(rng, 40), []
    for options in ({"passthrough_count": 2}, {"passthrough_count": 1, "class_count": 3}, top_options):
        forests.append(draw_forest(rng, rows, 3, 3, **options))
        rows = list(map(forests[-1].transform_row, rows))
    return DatasetConfig(NUMERIC_FEATURES, forests, TEXT_TARGET)


def generate_stacked(stem, rng):
    config = draw_stacked_config(rng)
    return config.generate_case(stem, [*CONTAINER_LAYOUTS, "hdf5"], draw_labeled_rows(rng, 30), draw_rows(rng, 4))


def generate_classifier(stem, rng):
    config, path = draw_stacked_config(rng, class_count=3), stem.with_suffix(".classifier")
    model, (first, second, top) = build_model(config.features, config.forests), config.forests
    parameters = {"layers": "auto", "trees": 3, "depth": 3, "priors": None, "one_hot": False}
    training = {"parameters": parameters | {"tolerance": 0.005, "random_state": 0}, "priors": [0.25, 0.5, 0.25]}
    training |= {"out_of_bag": [float("nan")] * 3, "held_out": []}
    classifier = StoredClassifier(model, build_layer(top, model.forest), Field("label", "text"), CLASSES, training)
    write_classifier(path, classifier, overwrite=False)
    queries = []
    for row in draw_rows(rng, 8):
        outputs = second.compute_features(first.transform_row(row)), top.compute_features(config.apply_layers(row))
        probabilities = [(lower + upper) / 2 for lower, upper in zip(*outputs, strict=True)]
        prediction = CLASSES[probabilities.index(max(probabilities))]
        queries.append({"row": row, "shares": probabilities, "prediction": prediction})
    return {"classifier": path.name, "features": config.features, "classes": CLASSES, "queries": queries}


def generate_shards(stem, rng):
    """Cover a shard in the shard list, a shard of an abandoned run, and two added files in natural order."""
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 3)
    config = DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, vote_options={"k": 5, "class_weight": "balanced"})
    rows, run_tags = draw_labeled_rows(rng, 24), ["0123456789abcdef", "fedcba9876543210"]
    abandoned, committed = (f"part-0-{tag}.bitpaths" for tag in run_tags)
    stem.mkdir()
    rows_by_file = {abandoned: rows[:2], committed: rows[:8], "day2.bitpaths": rows[8:16], "day10.bitpaths": rows[16:]}
    for name, shard_rows in rows_by_file.items():
        config.write_file(stem / name, shard_rows, "archive")
    with create_container(stem / "shards.list", growable=True) as writer:
        writer.commit({"layout": "shards", "runs": run_tags, "shards": [committed], "commit": None})
    return config.compute_expected([stem], dict(enumerate(rows)), draw_rows(rng, 3))


def generate_numbered(stem, rng):
    """Cover a numbered shard list with staged states, and a kept column whose type differs between shards."""
    forest = draw_forest(rng, draw_rows(rng, 40), 4, 3)
    narrow, config = (
        DatasetConfig(NUMERIC_FEATURES, [forest], TEXT_TARGET, kept={"count": [type_name]})
        for type_name in ("int8", "int16")
    )
    rows = [row | {"count": index if index < 12 else 300} for index, row in enumerate(draw_labeled_rows(rng, 18))]
    stem.mkdir()
    narrow.write_file(stem / "b.bitpaths", rows[:6])
    narrow.write_file(stem / "c.bitpaths", rows[6:12], "archive")
    bp.delete(stem, [])
    bp.append(stem / "b.bitpaths", config.build_table(rows[12:15]))
    with mock.patch("bpformat.shards.update.DirectoryUpdate.finish"):  # As if the writer had been killed.
        bp.delete(stem, [2, 7, 10])
    manifest = read_manifest(stem)
    assert len(manifest.staged) == 2
    (stem / "shards.list").unlink()
    config.write_file(stem / "a.bitpaths", rows[15:], "archive")
    names = [*manifest.shards, "removed.bitpaths"]
    create_manifest(stem, manifest._replace(shards=names, commit=None, id_offsets=[0, 6, 15], next_id=20))
    rows_by_id = {row_id: rows[row_id] for row_id in [0, 1, 3, 4, 5, 12, 13, 14, 6, 8, 9, 11]}
    return config.compute_expected([stem], rows_by_id | dict(enumerate(rows[15:], 20)), draw_rows(rng, 3))


def generate_erasing(stem, rng):
    """Cover an erasure in progress: only the first shard has a placeholder instead of the category."""
    config, rows = build_tiny_dataset()
    stem.mkdir()
    config.write_file(stem / "a.bitpaths", rows[:2], "archive")
    config.write_file(stem / "b.bitpaths", rows[2:], "archive")
    second_shard = (stem / "b.bitpaths").read_bytes()
    with mock.patch("bpformat.shards.update.DirectoryUpdate.finish"):  # As if the writer had been killed.
        bp.compact(stem, erase=CATEGORIES[-1])
    (stem / "b.bitpaths").write_bytes(second_shard)
    assert read_manifest(stem).erased
    return config.compute_expected([stem], dict(enumerate(rows)), rows[:1])


def generate_probability_tree(stem, rows, types, min_count):
    path = stem.with_suffix(".ptree")
    bp.ProbabilityTree.fit(build_table(rows, types), min_count=min_count).save(path)
    counts = Counter(tuple(row.values()) for row in rows)
    records = itertools.product(*(dict.fromkeys(row[name] for row in rows) for name in types))
    probabilities = [[list(record), counts[record] / len(rows)] for record in records]
    return {"ptree": path.name, "columns": types, "rows": len(rows), "min_count": min_count, "records": probabilities}


def generate_exact(stem, rng):
    features = {name: MIXED_FEATURES[name] for name in ("colour", "flag")}
    rows = draw_rows(rng, 60, features, size=lambda index: index % 3 * 300)
    return generate_probability_tree(stem, rows, features | {"size": ["int16"]}, 1)


def generate_generalizing(stem, rng):
    """Give every prefix at least `min_count` rows, so that the tree keeps the table's empirical probabilities."""
    counts = {("sun", True): 90, ("sun", False): 10, ("rain", True): 10, ("rain", False): 50, (None, False): 40}
    rows = [{"sky": sky, "walk": walk} for (sky, walk), count in counts.items() for _ in range(count)]
    return generate_probability_tree(stem, rows, {"sky": ["text"], "walk": ["bool"]}, 20)


# The keys are frozen: each is the stem of its case's files and the seed of its random generator.
CASES = {
    "tiny": generate_tiny,
    "mixed": generate_mixed,
    "unlabelled": generate_unlabeled,
    "changed": generate_changed,
    "keyed": generate_keyed,
    "chunks": generate_chunks,
    "imported": generate_imported,
    "regression": generate_regression,
    "types": generate_types,
    "stacked": generate_stacked,
    "summaries": generate_summaries,
    "partial": generate_partial,
    "optional_keys": generate_optional_keys,
    "classifier": generate_classifier,
    "shards": generate_shards,
    "numbered": generate_numbered,
    "erasing": generate_erasing,
    "unusual": generate_unusual,
    "exact": generate_exact,
    "generalising": generate_generalizing,
}
