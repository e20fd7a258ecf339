"""The `ptree` commands."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bpformat._utils.atomic_write import require_writable
from bpformat.cli import arguments
from bpformat.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from bpformat.probability.tree import ProbabilityTree


def register_commands(commands: arguments.Commands) -> None:
    group = commands.add_parser("ptree", help="Build probability trees, inspect them and sample from them.")
    subcommands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = arguments.add_command(subcommands, "fit", _run_fit)
    arguments.add_table(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the .ptree file to write")
    arguments.add_overwrite(parser)
    arguments.add_list(
        parser, "--columns", help="the levels, in order (names, lists with commas, or globs); default: all"
    )
    arguments.add_list(
        parser, "--bins", metavar="BINS", help="COLUMN=COUNT, COLUMN=EDGE,EDGE,..., or one COUNT for all"
    )
    parser.add_argument("--min-count", type=int, default=1, metavar="N", help="above 1, the tree generalizes")

    parser = _add_tree_command(subcommands, "sample", _run_sample)
    parser.add_argument("-n", "--n", type=int, required=True, help="the number of rows")
    parser.add_argument("--seed", type=int, help="default: different rows each time")
    arguments.add_list(
        parser,
        "--given",
        metavar="CONDITION",
        help="COLUMN=VALUE (repeat for more values; empty is missing), or a bound with <, <=, > or >=",
    )
    parser.add_argument(
        "--intervals",
        action=argparse.BooleanOptionalAction,
        help="write binned columns as intervals, or as values; default: intervals only for --bins",
    )
    arguments.add_output(parser)

    parser = _add_tree_command(subcommands, "show", _run_show)
    _add_pruning_options(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="the maximum number of branches; default: 200")

    parser = _add_tree_command(subcommands, "draw", _run_draw)
    _add_pruning_options(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help=".pdf, .png or .svg")
    arguments.add_overwrite(parser)

    parser = _add_tree_command(subcommands, "compare", _run_compare)
    arguments.add_table(parser)
    parser.add_argument("--sample", metavar="TABLE", help="sampled rows; default: 100,000 drawn now")
    parser.add_argument(
        "--holdout",
        metavar="TABLE",
        help="rows that the tree was not fitted on; adds the discriminator AUC and DCR share",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="also plot to this .pdf, .png or .svg")
    arguments.add_overwrite(parser)


def _run_fit(options: argparse.Namespace) -> None:
    """Count a table's rows into a probability tree.

    The default tree is exact: it contains the table's rows and can only resample them.
    """
    from bpformat.probability.tree import ProbabilityTree

    require_writable(options.output, overwrite=options.overwrite)
    table, bins = arguments.open_table(options), _parse_bins(options.bins)
    columns = arguments.expand_columns(options.columns, table.names) or None
    tree = ProbabilityTree.fit(table, columns=columns, bins=bins, min_count=options.min_count)
    tree.save(options.output, overwrite=options.overwrite)
    warning = " It contains every distinct row, and sampling it is resampling." if tree.min_count == 1 else ""
    print(f"{options.output}: {tree.rows:,} rows, {len(tree.columns):,} columns.{warning}", file=sys.stderr)


def _run_sample(options: argparse.Namespace) -> None:
    """Draw rows from a tree."""
    from bpformat.tables.io.writers import write_frames

    tree, given = _load_tree(options), options.given
    frames = tree.batches(options.n, seed=options.seed, given=given, intervals=options.intervals)
    if given:
        try:
            support = f"{tree.count(given):,} of {tree.rows:,} training rows match the condition"
            print(support + ("." if tree.min_count == 1 else " or share a bin with it."), file=sys.stderr)
        except InputError:  # `batches` has validated the condition, so it has several columns.
            print("A generalizing tree does not know how many training rows match several conditions.", file=sys.stderr)
    write_frames(
        map(_format_intervals, frames),
        options.output,
        overwrite=options.overwrite,
        escape_formulas=options.escape_formulas,
    )


def _run_show(options: argparse.Namespace) -> None:
    """Print a tree's most probable branches, each with its probability given the path above."""
    print(_load_tree(options).text(**arguments.select_options(options, "depth", "min_probability", "limit")))


def _run_draw(options: argparse.Namespace) -> None:
    """Draw an overview of a tree, and a page for each first value."""
    pruning_options = arguments.select_options(options, "depth", "min_probability")
    print(
        *_load_tree(options).draw(options.output, overwrite=options.overwrite, **pruning_options),
        sep="\n",
        file=sys.stderr,
    )


def _run_compare(options: argparse.Namespace) -> None:
    """Report how close a tree's sample is to a table."""
    holdout = options.holdout and arguments.open_table(argparse.Namespace(**vars(options) | {"table": options.holdout}))
    report = _load_tree(options).compare(arguments.open_table(options), options.sample, holdout=holdout)
    print(report)
    if options.output:
        print(*report.draw(options.output, overwrite=options.overwrite), sep="\n", file=sys.stderr)


def _add_tree_command(
    subcommands: arguments.Commands, name: str, handler: arguments.Handler
) -> argparse.ArgumentParser:
    parser = arguments.add_command(subcommands, name, handler)
    parser.add_argument("file", metavar="FILE", help="a .ptree file")
    return parser


def _add_pruning_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--depth", type=int, help="the maximum number of levels")
    parser.add_argument("--min-probability", type=float, metavar="P", help="omit paths with a lower probability")


def _load_tree(options: argparse.Namespace) -> "ProbabilityTree":
    from bpformat.probability.tree import ProbabilityTree

    return ProbabilityTree.load(options.file)


def _parse_bins(values: Sequence[str] | None) -> Any:
    def parse_edge(text: str) -> float:
        return int(text) if text.removeprefix("-").isdecimal() else arguments.parse_number(text)

    def parse_edges(text: str) -> Sequence[float | str]:
        try:
            return list(map(parse_edge, text.split(",")))
        except InputError:
            return text.split(",")  # Times, which `fit` parses in the type of their column.

    if values and len(values) == 1 and values[0].isdecimal():
        return int(values[0])
    texts = arguments.parse_pairs(values)
    return {name: parse_edges(text) if "," in text else parse_edge(text) for name, text in texts.items()}


def _format_intervals(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Only pandas reads intervals back from Parquet, and a spreadsheet has no cell type for them."""
    for name, dtype in frame.dtypes.items():
        if dtype == "category" and dtype.categories.inferred_type == "interval":
            frame[name] = frame[name].cat.rename_categories(str)
    return frame
