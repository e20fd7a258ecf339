"""mapped.md: the description, and the query results, which are the same for every layout."""

import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

from .blend import Blend
from .columns import read_columns, validate_class_counts
from .errors import check_rule
from .forest import Forest, Layer
from .schema import Schema
from .values import NUMERIC_TYPES, Value, is_missing, is_strictly_increasing, is_unique, read_field

DESCRIPTION_DEFAULTS = {
    "task": None,
    "targets": [],
    "kept": [],
    "lossless": 0,
    "missing_labels": False,
    "unsampled_missing": [],
    "id": None,
    "next_id": 0,
    "layers": [],
    "k": 10,
    "metric": "hamming",
    "weights": "uniform",
    "predictor": "knn",
    "class_weight": None,
    "metadata": {},
    "tuning": {},
    "columns": None,
    "class_counts": None,
}


class Row(NamedTuple):
    code: str
    id: Value
    labels: list[Value]
    kept: list[Value]

    @property
    def is_labeled(self) -> bool:
        return not any(map(is_missing, self.labels))


class Model(NamedTuple):
    schema: Schema
    layers: list[Layer]
    forest: Forest

    def find_used_columns(self) -> set[int]:
        """Return the columns of the schema that a split tests, directly or after layers have copied them."""
        columns = {node.column for node in self.forest.nodes}
        for layer in reversed(self.layers):
            columns = {column for column in columns if column < layer.passthrough_count}
            columns |= {node.column for node in layer.forest.nodes}
        return columns - {-1}

    def encode_features(self, features: list[float]) -> str:
        for layer in self.layers:
            features = layer.transform(features)
        return self.forest.encode_paths([path for _, path in self.forest.traverse_trees(features)])


def read_description(record: dict[str, object]) -> SimpleNamespace:
    """Validate a description, and return its keys as attributes, with defaults applied."""
    description = SimpleNamespace(**DESCRIPTION_DEFAULTS | record)
    description.targets = list(map(read_field, description.targets))
    description.kept = list(map(read_field, description.kept))
    description.id = description.id and read_field(description.id)
    task, targets, class_weight = description.task, description.targets, description.class_weight

    valid_tasks = ("classification", "regression") if targets else (None,)
    check_rule(task in valid_tasks, f"task must be one of {valid_tasks}, got {task!r}")
    if task == "regression":
        is_numeric = all(target.type in (*NUMERIC_TYPES, "bool") for target in targets)
        check_rule(is_numeric, "regression targets must be numeric or boolean")
    check_rule(description.k >= 1, f"k must be >= 1, got {description.k}")
    check_rule(description.metric in ("hamming", "leaf", "ercp"), f"unknown metric {description.metric!r}")
    check_rule(description.weights in ("uniform", "distance"), f"unknown weights {description.weights!r}")
    valid_predictors = ("knn", "blend") if targets else ("knn",)
    check_rule(description.predictor in valid_predictors, f"predictor must be one of {valid_predictors}")
    if class_weight is not None:
        check_rule(task == "classification" and len(targets) == 1, "class_weight needs one classification target")
    if class_weight not in (None, "balanced"):
        is_valid = all(type(weight) is float and 0 < weight < math.inf for _, weight in class_weight)
        check_rule(is_valid, "class weights must be finite positive floats")
    check_rule(isinstance(description.metadata, dict), "metadata must be a map")
    check_rule(isinstance(description.tuning, dict), "tuning must be a map")
    check_rule(description.lossless in range(len(description.kept) + 1), "lossless must be a count of kept columns")
    check_rule(
        all(index in range(description.features) for index in description.unsampled_missing),
        "unsampled_missing must list features",
    )
    check_rule(isinstance(description.missing_labels, bool), "missing_labels must be a boolean")
    return description


class Dataset:
    """A model and its live rows, in order. A query option that is None takes its value from the description."""

    def __init__(self, description: SimpleNamespace, model: Model, rows: Iterable[Row], blend: list | None) -> None:
        self.description, self.model = description, model
        self.schema, self.layers, self.forest = model
        self.forests = [*(layer.forest for layer in self.layers), self.forest]
        self.validate_model()
        check_rule((blend is None) == (description.predictor == "knn"), 'only the predictor "blend" has a blend')
        self.blend = None if blend is None else Blend(*blend, self)
        self.rows = list(rows)
        self.validate_rows()
        self.columns = read_columns(description, self.schema)
        validate_class_counts(description, [row.labels for row in self.rows])

    def validate_model(self) -> None:
        description = self.description
        shapes = [[len(forest.roots), forest.depth] for forest in self.forests]
        expected_shapes = [*description.layers, [description.trees, description.depth]]
        check_rule(shapes == expected_shapes, f"the forests have shapes {shapes}, expected {expected_shapes}")
        check_rule(len(self.schema.kinds) == description.features, "the schema must have `features` columns")
        column_counts = [forest.column_count for forest in self.forests]
        input_counts = [description.features, *(layer.output_count for layer in self.layers)]
        check_rule(column_counts == input_counts, f"the forests have {column_counts} columns, expected {input_counts}")

    def validate_rows(self) -> None:
        description, ids = self.description, [row.id for row in self.rows]
        labels = [label for row in self.rows for label in row.labels]
        check_rule(len(ids) == description.rows, f"the file has {len(ids)} rows, expected {description.rows}")
        check_rule(not any(map(is_missing, ids)), "ids must not be missing")
        check_rule(description.missing_labels or not any(map(is_missing, labels)), "labels must not be missing")
        check_rule(is_unique(ids), "ids must be distinct")
        if not description.id:
            is_valid = is_strictly_increasing([-1, *ids, description.next_id])
            check_rule(is_valid, "automatic ids must be non-negative, increasing and less than next_id")
        if description.task == "regression":
            check_rule(math.inf not in labels and -math.inf not in labels, "regression labels must not be infinite")
        for code in {row.code for row in self.rows}:
            check_rule(self.forest.encode_paths(self.forest.decode_paths(code)) == code, "codes must be well formed")

    def encode(self, row: dict[str | int, Value]) -> str:
        return self.model.encode_features(self.schema.encode_row(row, self.model.find_used_columns()))

    def rank_rows(self, code: str, metric: str | None) -> list[tuple[int, Row]]:
        """Return (distance, row) pairs, sorted by distance and then by row order."""
        stored_codes, metric = {row.code for row in self.rows}, metric or self.description.metric
        distances = {other: self.forest.compute_distance(code, other, metric) for other in stored_codes}
        return sorted(((distances[row.code], row) for row in self.rows), key=lambda pair: pair[0])

    def neighbours(self, code: str, k: int | None = None, metric: str | None = None) -> list[tuple[int, Value]]:
        """Return (distance, id) pairs for the `k` nearest rows."""
        return [(distance, row.id) for distance, row in self.rank_rows(code, metric)[: k or self.description.k]]

    def find_voters(self, code: str, k: int | None, metric: str | None) -> list[tuple[int, Fraction, Row]]:
        """Return the distance and the uniform weight of each row that votes."""
        ranked_rows = [(distance, row) for distance, row in self.rank_rows(code, metric) if row.is_labeled]
        k = min(k or self.description.k, len(ranked_rows))
        distances = [distance for distance, _ in ranked_rows]
        kth_distance = distances[k - 1]
        tie_weight = Fraction(k - distances.index(kth_distance), distances.count(kth_distance))
        return [
            (distance, tie_weight if distance == kth_distance else Fraction(1), row)
            for distance, row in ranked_rows
            if distance <= kth_distance
        ]

    def select_voters(
        self, code: str, k: int | None, metric: str | None, weights: str | None
    ) -> list[tuple[Fraction, Row]]:
        """Return (weight, row) pairs for the rows that vote."""
        voters = self.find_voters(code, k, metric)
        if (weights or self.description.weights) == "distance":
            exact_matches = [(distance, weight, row) for distance, weight, row in voters if distance == 0]
            voters = exact_matches or [(distance, weight / distance, row) for distance, weight, row in voters]
        if class_weights := self.compute_class_weights():
            return [(weight * class_weights.get(row.labels[0], 1), row) for _, weight, row in voters]
        return [(weight, row) for _, weight, row in voters]

    def compute_class_weights(self) -> dict[Value, Fraction]:
        if self.description.class_weight == "balanced":
            counts = Counter(row.labels[0] for row in self.rows if row.is_labeled)
            return {label: Fraction(1, count) for label, count in counts.items()}
        return {label: Fraction(weight) for label, weight in self.description.class_weight or []}

    def compute_probabilities(
        self, code: str, k: int | None = None, metric: str | None = None, weights: str | None = None
    ) -> list[dict[Value, Fraction | float]]:
        """For each target, map each voting label to its fraction of the total weight, or to its blended probability."""
        if self.blend and (k, metric, weights) == (None, None, None):
            return [self.blend.compute_probabilities(code, target) for target in range(len(self.description.targets))]
        voters = self.select_voters(code, k, metric, weights)
        total_weight = sum(weight for weight, _ in voters)
        distributions: list[dict[Value, Fraction]] = [{} for _ in self.description.targets]
        for weight, row in voters:
            for distribution, label in zip(distributions, row.labels, strict=True):
                distribution[label] = distribution.get(label, 0) + weight / total_weight
        return distributions

    def predict(
        self, code: str, k: int | None = None, metric: str | None = None, weights: str | None = None
    ) -> list[Value]:
        """Return the predicted class or the weighted mean for each target."""
        if self.blend and (k, metric, weights) == (None, None, None) and self.description.task == "regression":
            return [self.blend.predict_value(code, target) for target in range(len(self.description.targets))]
        distributions = self.compute_probabilities(code, k, metric, weights)
        if self.description.task == "regression":
            return [
                float(sum(Fraction(label) * probability for label, probability in distribution.items()))
                for distribution in distributions
            ]
        return [max(sorted(distribution), key=distribution.__getitem__) for distribution in distributions]
