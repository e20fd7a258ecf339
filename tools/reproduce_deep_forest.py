"""Reproduce the experiments of "The investigation of deep data representations based on decision tree ensembles for
classification problems", and compare them with layers="auto".

TABLE is a Parquet file with the labels in the column `target`. For `cifar` and `cifar-auto` it contains HOG features
of CIFAR-100, with the 10,000 test images last. For `shallow` it is any table, of which a random 20% is held out.
"""

import argparse

import pandas as pd
from benchmarks import get_peak_memory_bytes
from sklearn.model_selection import train_test_split

import bpformat as bp

# The values of `layers` that each experiment fits, in order.
EXPERIMENTS = {
    "cifar": [[(500, 20)], [(500, 20), (1000, 25)]],
    "cifar-auto": ["auto"],
    "shallow": [[(500, 2)] * layer_count for layer_count in (1, 2, 3)],
}


def format_percentages(scores: list[float]) -> str:
    return ", ".join(f"{score:.2%}" for score in scores) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("table", metavar="TABLE")
    parser.add_argument("--threads", type=int, default=-1, help="thread count (default: all cores)")
    options = parser.parse_args()
    table = pd.read_parquet(options.table)
    if options.experiment == "shallow":
        split_options = {"test_size": 0.2, "random_state": 0}
    else:
        split_options = {"test_size": 10_000, "shuffle": False}
    X, X_test, y, y_test = train_test_split(table.drop(columns="target"), table["target"], **split_options)
    forest = bp.DeepForestClassifier(random_state=0, n_jobs=options.threads)
    for layers in EXPERIMENTS[options.experiment]:
        forest.set_params(layers=layers, warm_start=layers != "auto").fit(X, y)
        print(
            f"layers={layers}: fitted {forest.layers_}; test {forest.score(X_test, y_test):.2%}; "
            f"out of bag {format_percentages(forest.oob_scores_)}; "
            f"held out {format_percentages(forest.held_out_scores_)}; "
            f"peak memory so far {get_peak_memory_bytes() / 1e9:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
