"""Random oracle forests, and their conversion to the library's model types."""

import itertools

import numpy as np

from bpformat.core.model import Model
from bpformat.forest.layers import Layer
from bpformat.forest.structure import Forest
from bpformat.tables.schema import Schema
from tests.conformance.generators.oracle import Node, OracleForest

CATEGORIES = ["blue", "green", "red", "été"]


def draw_forest(rng, rows, tree_count, depth, passthrough_count=0, class_count=0):
    """Draw unbalanced trees that split on the values in `rows` and send missing values to a random side."""
    column_values = {name: sorted({row[name] for row in rows} - {None}) for name in rows[0]}

    def draw_subtree(level):
        if level == depth or (level > 0 and rng.random() < 0.2):
            classes = rng.sample(range(class_count), 2) if class_count else []
            probability = float(np.float32(rng.random()))
            probabilities = [probability, float(np.float32(1 - probability))]
            return Node(probabilities=dict(zip(sorted(classes), probabilities, strict=False)))
        name = rng.choice([name for name, values in column_values.items() if len(values) > 1])
        values = column_values[name]
        test = set(rng.sample(values, 2)) if isinstance(values[0], str) else rng.choice(values[:-1])
        return Node(name, test, rng.random() < 0.5, (draw_subtree(level + 1), draw_subtree(level + 1)))

    return OracleForest([draw_subtree(0) for _ in range(tree_count)], depth, passthrough_count, class_count)


def list_nodes(oracle):
    return [node for root in oracle.roots for node in root.list_preorder()]


def list_splits(oracle):
    return [node for node in list_nodes(oracle) if node.children]


def build_model(types, oracles, matrix_rule=""):
    """Build a `Model`. `types` maps features to field records without names; `oracles` are the layers, then the top."""
    kinds = {name: build_column_kind(name, field_type, oracles[0]) for name, field_type in types.items()}
    record = {"kinds": list(kinds.values()), "columns": list(range(len(kinds))), "names": list(kinds)}
    schema, layers = Schema.from_record(record | {"targets": [], "others": [], "matrix_rule": matrix_rule}), []
    for oracle in oracles[:-1]:
        layers.append(build_layer(oracle, build_forest(oracle, kinds)))
        kinds = {column: {} for column in range(layers[-1].output_count)}
    return Model(schema, build_forest(oracles[-1], kinds), "random", tuple(layers))


def build_column_kind(name, field_type, oracle):
    tests = [node.test for node in list_splits(oracle) if node.column == name]
    if field_type == ["text"]:
        return {"type": field_type, "categories": sorted(set().union(*tests, CATEGORIES))}
    if field_type[0] in ("date", "timestamp", "uint64"):
        bin_edges = [test - 2**63 * (field_type == ["uint64"]) for test in sorted(set(tests))]
        return {"type": field_type, "knots": bin_edges}
    return {"type": field_type}


def build_forest(oracle, kinds):
    threshold_splits = [node for node in list_splits(oracle) if not isinstance(node.test, set)]
    thresholds = {name: sorted({node.test for node in threshold_splits if node.column == name}) for name in kinds}
    nodes, sets = [], []
    for node in list_nodes(oracle):
        if not node.children:
            nodes.append((-1, 0, False))
            continue
        if isinstance(node.test, set):
            sets.append(sorted(map(kinds[node.column]["categories"].index, node.test)))
            test = -len(sets)
        else:
            test = thresholds[node.column].index(node.test)
        nodes.append((list(kinds).index(node.column), test, node.missing_right))
    # A cell exceeds bin edge i if and only if more than i bin edges are less than the cell.
    encoded_thresholds = [
        np.arange(len(values)) + 0.5 if "knots" in kinds[name] else values for name, values in thresholds.items()
    ]
    column, test, missing_right = zip(*nodes, strict=True)
    arrays = np.array(column, np.int32), np.array(test, np.int32), np.array(missing_right)
    return Forest(oracle.depth, *arrays, *flatten_lists(encoded_thresholds, np.float64), *flatten_lists(sets, np.int32))


def flatten_lists(lists, dtype):
    """Return the concatenated values and the offset of each list."""
    return np.array(list(itertools.chain(*lists)), dtype), np.cumsum([0, *map(len, lists)])


def build_layer(oracle, forest):
    extras = {"passed": np.array([oracle.passthrough_count], "<i8")}
    if oracle.class_count:
        distributions = [leaf.probabilities for root in oracle.roots for leaf in root.list_leaves()]
        extras |= {
            "class_count": np.array([oracle.class_count], "<i8"),
            "leaf_sizes": np.array(list(map(len, distributions)), "<i4"),
            "classes": flatten_lists(distributions, "<i4")[0],
            "shares": flatten_lists([distribution.values() for distribution in distributions], "<f4")[0],
        }
    return Layer.from_extras(forest, extras)


def convert_lightgbm_booster(booster):
    """Build an oracle from LightGBM's model dump. The model must have one categorical column, of text."""
    dump, [categories] = booster.dump_model(), booster.pandas_categorical

    def convert_subtree(node, split_count):
        if "leaf_index" in node:
            return Node(number=split_count + node["leaf_index"])
        test, missing_right = node["threshold"], not node["default_left"]
        if node["decision_type"] == "==":
            test, missing_right = set(categories) - {categories[int(code)] for code in test.split("||")}, True
        elif node["missing_type"] == "None":  # LightGBM then treats a missing value as zero.
            missing_right = test < 0
        children = convert_subtree(node["left_child"], split_count), convert_subtree(node["right_child"], split_count)
        name = dump["feature_names"][node["split_feature"]]
        return Node(name, test, missing_right, children, number=node["split_index"])

    def measure_height(node):
        return max((1 + measure_height(child) for child in node.children), default=0)

    roots = [convert_subtree(tree["tree_structure"], tree["num_leaves"] - 1) for tree in dump["tree_info"]]
    return OracleForest(roots, max(map(measure_height, roots)))
