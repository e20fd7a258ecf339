"""Reproduce "Bitpaths: compressing datasets without decreasing predictive performance", and tune at the same size.

    python tools/reproduce_paper.py DATA RESULTS [--tables NAME ...] [--parts NAME ...]

DATA contains NAME.parquet files with a `target` column. The result of each experiment (--parts) on each table is
saved in RESULTS, and later runs reuse it. The report covers every result in RESULTS, with the paper's figures in
parentheses and a fold count below 10 in brackets.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks import find_table, print_header, print_row
from scipy import stats
from sklearn.model_selection import KFold, StratifiedKFold

from bpformat._utils.plotting import create_figure, save_figures
from bpformat.evaluation import evaluate, score_by_size
from bpformat.evaluation.drawing import draw_curve

FOLD_COUNT = 10
NO_RESULT = "n/a"
METHODS = ["knn", "forest", "ercp", "bitpaths"]
# Table 2 of the paper: the accuracy of each of METHODS, and the compression ratio.
PAPER_RESULTS = pd.DataFrame.from_dict(
    {
        "breast_cancer": (0.964, 0.969, 0.968, 0.966, 0.72),
        "tic_tac_toe": (0.824, 0.926, 0.918, 0.948, 0.72),
        "monks_problem_2": (0.809, 0.960, 0.942, 0.942, 0.48),
        "scene": (0.950, 0.908, 0.926, 0.931, 23.9),
        "fashion_mnist_2_4": (0.870, 0.868, 0.875, 0.881, 62.7),
        "ijcnn1": (0.975, 0.964, 0.979, 0.983, 1.76),
        "covertype": (0.971, 0.770, 0.905, 0.908, 4.32),
        "higgs": (0.807, 0.826, 0.820, 0.825, 2.64),
        "gina_agnostic": (0.826, 0.922, 0.937, 0.935, 77.6),
        "webspam": (0.982, 0.959, 0.984, 0.983, 20.3),
    },
    "index",
    columns=[*METHODS, "ratio"],
)
EXTRA_TABLES = ["adult", "electricity", "california_housing", "diamonds"]
REGRESSION_TABLES = ["california_housing", "diamonds"]
EXPERIMENTS = ["tuned", "default", "ercp", "curve"]
EXTRA_TABLE_EXPERIMENTS = ["tuned", "default"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("results_directory", type=Path, metavar="RESULTS")
    parser.add_argument(
        "--tables",
        nargs="*",
        default=[*PAPER_RESULTS.index, *EXTRA_TABLES],
        help="with no names, only report",
    )
    parser.add_argument("--parts", dest="experiments", nargs="+", default=EXPERIMENTS, choices=EXPERIMENTS)
    parser.add_argument(
        "--folds", type=int, default=FOLD_COUNT, choices=range(1, FOLD_COUNT + 1), help="run only the first folds"
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    options.results_directory.mkdir(parents=True, exist_ok=True)
    for name in options.tables:
        run_pending_experiments(name, options)
    print_report(options.results_directory)


def run_pending_experiments(name, options):
    """Run and save each requested experiment on table `name` that has no result file."""
    supported_experiments = EXPERIMENTS if name in PAPER_RESULTS.index else EXTRA_TABLE_EXPERIMENTS
    pending_paths = {}
    for experiment in options.experiments:
        path = options.results_directory / f"{name}.{experiment}.csv"
        if experiment in supported_experiments and not path.exists():
            pending_paths[experiment] = path
    if not pending_paths or (table := load_table(name, options.data_directory)) is None:
        return
    for experiment, path in pending_paths.items():
        print(name, experiment, file=sys.stderr)
        result = run_experiment(name, table, experiment, options.folds, options.threads)
        path.write_text(result.assign(folds=options.folds, rows=len(table)).to_csv())


def load_table(name, directory):
    if (path := find_table(directory, name)) is None:
        print(f"{name} is not in {directory}", file=sys.stderr)
        return None
    table = pd.read_parquet(path)
    if name == "covertype" and table["target"].nunique() > 2:
        return table.assign(target=table["target"].astype(int) == 2)
    return table


def run_experiment(name, table, experiment, fold_count, threads):
    """Cross-validate on the first `fold_count` of the `FOLD_COUNT` folds."""
    splitter = KFold if name in REGRESSION_TABLES else StratifiedKFold
    folds = list(splitter(FOLD_COUNT, shuffle=True, random_state=0).split(table, table["target"]))[:fold_count]
    options = {"target": "target", "folds": folds, "threads": threads}
    if experiment == "curve":
        return score_by_size(table, **options)
    if experiment == "ercp":  # On Bitpaths' random forest; "default" includes ERCP on extremely randomized trees.
        return evaluate(table, methods="bitpaths", metric="ercp", sizes=False, **options)
    if experiment == "tuned":
        return evaluate(table, methods="bitpaths", tune=True, **options)
    return evaluate(table, methods=["forest", "bitpaths"] if name in EXTRA_TABLES else METHODS, **options)


def read_results(directory, experiment):
    """Return the saved results of `experiment` by table name."""
    paths = sorted(directory.glob(f"*.{experiment}.csv"))
    return {path.name.split(".")[0]: pd.read_csv(path, index_col=0) for path in paths}


def print_report(directory):
    """Print the result tables and rank tests, and save the figures in `directory`."""
    tuned, default, ercp, curves = (read_results(directory, experiment) for experiment in EXPERIMENTS)
    print_scores(default, ercp, tuned)
    print_sizes(default, tuned)
    scores = pd.DataFrame({name: default[name]["score"] for name in PAPER_RESULTS.index if name in default}).T
    if len(scores) > 1:
        draw_ranks(*compare_ranks(scores), directory / "ranks.png")
    if curves:
        draw_curves(curves, default, tuned, directory / "curves.png")


def format_score(results, name, method, *, with_std=False):
    if name not in results:
        return NO_RESULT
    result = results[name].loc[method]
    std_suffix = f" ± {result['std']:.3f}" if with_std else ""
    fold_suffix = f" [{result['folds']:.0f}]" if result["folds"] < FOLD_COUNT else ""
    return f"{result['score']:.3f}{std_suffix}{fold_suffix}"


def format_archive_size(results, name, method):
    return f"{results[name].loc[method, 'archive_bytes']:,.0f}" if name in results else NO_RESULT


def print_scores(default, ercp, tuned):
    print_header("Table", "Raw KNN", "Forest", "ERCP, extra trees", "ERCP, random forest", "Bitpaths", "Tuned")
    for name, paper_scores in PAPER_RESULTS.iterrows():
        cells = [f"{format_score(default, name, method)} ({paper_scores[method]:.3f})" for method in METHODS]
        cells.insert(METHODS.index("bitpaths"), format_score(ercp, name, "bitpaths"))
        print_row(name, *cells, format_score(tuned, name, "bitpaths", with_std=True))

    print_header("Table", "Forest", "Bitpaths", "Tuned")
    columns = [(default, "forest"), (default, "bitpaths"), (tuned, "bitpaths")]
    for name in EXTRA_TABLES:
        print_row(name, *(format_score(results, name, method, with_std=True) for results, method in columns))


def print_sizes(default, tuned):
    print_header(
        "Table", "Paper's ratio", "Ratio, mapped", "Ratio, archive", "Archive, bytes", "ERCP archive", "Tuned archive"
    )
    archive_columns = [(default, "bitpaths"), (default, "ercp"), (tuned, "bitpaths")]
    for name in PAPER_RESULTS.index.intersection(list(default), sort=False):
        result = default[name].loc["bitpaths"]
        raw_bytes = result["rows"] * default[name].loc["knn", "bits"] / 8
        ratios = [result["paper_ratio"], raw_bytes / result["mapped_bytes"], raw_bytes / result["archive_bytes"]]
        print_row(
            name,
            *(f"{ratio:.3g}" for ratio in ratios),
            *(format_archive_size(results, name, method) for results, method in archive_columns),
        )


def compare_ranks(scores):
    """Print the mean ranks and their tests at the 5% level; return the ranks and Nemenyi's critical difference."""
    table_count, method_count = scores.shape
    ranks = scores.rank(axis=1, ascending=False).mean().sort_values()
    friedman = stats.friedmanchisquare(*scores.T.to_numpy())
    max_statistic = table_count * (method_count - 1)
    iman_davenport = (table_count - 1) * friedman.statistic / np.float64(max_statistic - friedman.statistic)
    iman_davenport_pvalue = stats.f.sf(iman_davenport, method_count - 1, (method_count - 1) * (table_count - 1))
    standard_error = np.sqrt(method_count * (method_count + 1) / (6 * table_count))
    nemenyi = stats.studentized_range.ppf(0.95, method_count, np.inf) / np.sqrt(2) * standard_error
    bonferroni_dunn = stats.norm.isf(0.025 / (method_count - 1)) * standard_error
    print(f"\nMean ranks over {table_count} tables:", ", ".join(f"{name} {rank:.2f}" for name, rank in ranks.items()))
    print(f"Friedman: {friedman.statistic:.2f}, p = {friedman.pvalue:.3f}")
    print(f"Iman-Davenport: {iman_davenport:.2f}, p = {iman_davenport_pvalue:.3f}")
    print(f"Critical difference: Nemenyi {nemenyi:.2f}, Bonferroni-Dunn {bonferroni_dunn:.2f}")
    return ranks, nemenyi


def draw_ranks(ranks, critical_difference, path):
    figure = create_figure(6, 2.6, "constrained")
    axes = figure.subplots()
    axes.errorbar(ranks, ranks.index, xerr=critical_difference / 2, fmt="o", capsize=4)
    axes.invert_yaxis()
    axes.set(xlabel="mean rank (1 is best)", title="Methods whose bars do not overlap differ (Nemenyi, 5%)")
    save_figures([figure], path, overwrite=True)


def draw_curves(curves, default, tuned, path):
    names = [name for name in PAPER_RESULTS.index if name in curves]
    column_count = min(len(curves), 3)
    row_count = math.ceil(len(names) / column_count)
    figure = create_figure(3.6 * column_count, 2.8 * row_count + 0.4, "constrained")
    for index, name in enumerate(names, start=1):
        axes = figure.add_subplot(row_count, column_count, index, title=name, ylabel="accuracy")
        draw_curve(axes, curves[name], default.get(name))
        if name in tuned:
            axes.plot(*tuned[name].loc["bitpaths", ["bits", "score"]], "k*", markersize=10, label="tuned")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    save_figures([figure], path, overwrite=True)


if __name__ == "__main__":
    main()
