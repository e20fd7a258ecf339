"""blend.md: leaf scores, and their combination with the labels of neighbors."""

import math
import struct
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING

from .errors import check_rule
from .values import Value, is_unique

if TYPE_CHECKING:
    from .dataset import Dataset, Row

MAX_MAGNITUDE = 1e6


class Blend:
    def __init__(self, record: dict[str, list], scores: bytes, dataset: "Dataset") -> None:
        self.dataset, self.classes, self.k_values = dataset, record["classes"], record["k"]
        self.intercepts, self.scales, self.coefficients = record["intercepts"], record["scales"], record["coefficients"]
        targets, is_regression = dataset.description.targets, dataset.description.task == "regression"
        output_count = len(targets) if is_regression else sum(map(len, self.classes))
        leaves = [index for index, node in enumerate(dataset.forest.nodes) if node.column == -1]
        entry_count = output_count * len(leaves)
        check_rule(len(self.classes) == (0 if is_regression else len(targets)), "expected classes for each target")
        check_rule(all(map(is_unique, self.classes)), "the classes of a target must be distinct")
        check_rule(
            len(self.intercepts) == len(self.scales) == output_count, "expected an intercept and a scale per output"
        )
        check_rule(
            1 <= len(self.k_values) <= 16 and all(k in range(1, 1025) for k in self.k_values), "k is out of range"
        )
        check_rule(len(self.coefficients) == 2 + 2 * len(self.k_values), "expected 2 + 2 * len(k) coefficients")
        check_rule(len(scores) == 2 * entry_count, "expected a score per output and leaf")
        entries = [struct.unpack("<e", bytes(pair))[0] for pair in zip(scores, scores[entry_count:], strict=False)]
        check_rule(all(map(math.isfinite, [*entries, *self.intercepts, *self.scales])), "a value is not finite")
        check_rule(all(scale > 0 for scale in self.scales), "scales must be positive")
        bounded = self.coefficients + ([] if is_regression else self.intercepts)
        check_rule(all(abs(value) <= MAX_MAGNITUDE for value in bounded), "a value exceeds 10^6")
        self.scores = [
            dict(zip(leaves, entries[output * len(leaves) :], strict=False)) for output in range(output_count)
        ]

    def sum_scores(self, code: str, output: int) -> float:
        return sum(self.scores[output][leaf] for leaf, _ in self.dataset.forest.follow_code(code))

    def compute_means(self, code: str, function: Callable[["Row"], float]) -> list[float]:
        """Return the weighted mean of `function` over the voters for each k."""
        means = []
        for k in self.k_values:
            voters = [
                (weight / (1 + distance), row) for distance, weight, row in self.dataset.find_voters(code, k, "leaf")
            ]
            means.append(sum(weight * function(row) for weight, row in voters) / sum(weight for weight, _ in voters))
        return means

    def combine(
        self, code: str, output: int, intercept: float, label: Callable[["Row"], float], fit: Callable[["Row"], float]
    ) -> float:
        residuals = self.compute_means(code, lambda row: label(row) - fit(row))
        votes = [math.log(1 / 128 + mean) if self.classes else mean for mean in self.compute_means(code, label)]
        terms = [self.sum_scores(code, output), intercept, *votes, *residuals]
        return math.sumprod(self.coefficients, terms)

    def predict_value(self, code: str, target: int) -> float:
        intercept, scale = self.intercepts[target], self.scales[target]
        return intercept + scale * self.combine(
            code,
            target,
            0,
            lambda row: (row.labels[target] - intercept) / scale,
            lambda row: self.sum_scores(row.code, target),
        )

    def compute_probabilities(self, code: str, target: int) -> dict[Value, float]:
        """Return the probability of each class of one target, after any class weights."""
        offset = sum(map(len, self.classes[:target]))
        output_by_class = {normalize(value): offset + index for index, value in enumerate(self.classes[target])}
        classes = {row.labels[target] for row in self.dataset.rows if row.is_labeled}
        outputs = {value: output_by_class[normalize(value)] for value in classes if normalize(value) in output_by_class}

        def indicate(value: Value) -> Callable[["Row"], float]:
            return lambda row: row.labels[target] == value

        def fit(value: Value) -> Callable[["Row"], float]:
            return lambda row: apply_softmax(
                {
                    other: self.intercepts[output] + self.sum_scores(row.code, output)
                    for other, output in outputs.items()
                }
            )[value]

        probabilities = {
            value: sum(self.compute_means(code, indicate(value))) / len(self.k_values)
            for value in classes - set(outputs)
        }
        remainder = 1 - sum(probabilities.values())
        logits = {
            value: self.combine(code, output, self.intercepts[output], indicate(value), fit(value))
            for value, output in outputs.items()
        }
        probabilities |= {value: remainder * probability for value, probability in apply_softmax(logits).items()}
        class_weights = self.dataset.compute_class_weights()
        weighted = {value: probability * class_weights.get(value, 1) for value, probability in probabilities.items()}
        return {value: weight / sum(weighted.values()) for value, weight in weighted.items()}


def normalize(value: Value) -> Value:
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def apply_softmax(logits: dict[Value, float]) -> dict[Value, float]:
    exponentials = {value: math.exp(logit - max(logits.values())) for value, logit in logits.items()}
    return {value: exponential / sum(exponentials.values()) for value, exponential in exponentials.items()}
