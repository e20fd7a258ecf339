"""The `predict`, `neighbors`, `decode` and `export` commands. Each writes a table to standard output or to a file."""

from argparse import ArgumentParser, Namespace

from bpformat._utils.garbage_collection import pause_garbage_collection
from bpformat.cli import arguments
from bpformat.typing import PREDICTORS


def register_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, "predict", _run_predict)
    _add_query_arguments(parser)
    parser.add_argument(
        "--predictor", choices=PREDICTORS, help="default: the file's, or knn with a vote option or filter"
    )
    parser.add_argument("--explain", action="store_true", help="add a readable rule for each row")
    parser.add_argument("--proba", action="store_true", help="add each class's probability")
    arguments.add_list(
        parser, "--quantiles", help="add these quantiles of a regression, such as 0.05,0.95", metavar="Q"
    )

    parser = arguments.add_command(commands, "neighbors", _run_neighbors)
    _add_query_arguments(parser)
    parser.add_argument("--radius", type=float, help="list every row within this distance instead of the nearest k")
    parser.add_argument("--ties", choices=["first", "all"], default="first", help="all: list every row that voted")
    parser.add_argument("--with-prediction", action="store_true", help="add the prediction of each query row")
    parser.add_argument("--with-conditions", action="store_true", help="add a rule that holds for both rows")

    parser = arguments.add_command(commands, "decode", _run_decode)
    parser.add_argument("file", metavar="FILE", help="a file, or a directory of shards")
    arguments.add_list(parser, "--ids", help="default: every row", metavar="ID")
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--bounds", action="store_true", help="intervals and category sets instead of values")
    output_format.add_argument("--explain", action="store_true", help="a readable rule for each row")
    add_execution_arguments(parser)

    parser = arguments.add_command(commands, "export", _run_export)
    parser.add_argument("file", metavar="FILE", help="a file, or a directory of shards")
    arguments.add_list(parser, "--columns", help="default: every column that is stored exactly")
    arguments.add_list(parser, "--ids", help="default: every row", metavar="ID")
    parser.add_argument("--with-ids", action="store_true", help="add the ids as the first column")
    _add_filter(parser)
    add_execution_arguments(parser)


def _add_filter(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--where",
        action="append",
        metavar="CONDITION",
        help="filter stored rows by an exactly stored column, such as year>=2020 or city=Oslo,Bergen; repeatable",
    )


def _add_query_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file, or a directory of shards")
    arguments.add_table(parser, "?")
    arguments.add_vote_options(parser)
    _add_filter(parser)
    arguments.add_list(parser, "--match-on", help="exactly stored columns in which a neighbor must equal the query row")
    parser.add_argument("--before", metavar="COLUMN", help="an exactly stored column in which a neighbor must be less")
    parser.add_argument("--recall", type=float, help="below 1, a faster search that finds about this fraction")
    arguments.add_list(parser, "--carry", help="columns of TABLE to copy to the output")
    add_execution_arguments(parser)


def add_execution_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler whose workers read the shards")
    arguments.add_output(parser)
    arguments.add_threads(parser)


def _run_predict(options: Namespace) -> None:
    """Predict a table's rows from their nearest stored rows.

    Without a table, predict each stored row from the others (leave-one-out).
    """
    with pause_garbage_collection():  # Imports create many objects and no garbage.
        from bpformat.cli.prediction_output import iter_predictions
        from bpformat.cli.query_output import write_query_output

    write_query_output(iter_predictions, options)


def _run_neighbors(options: Namespace) -> None:
    """List the stored rows nearest to each row of a table.

    Without a table, list the neighbors of each stored row: the edges of the nearest-neighbor graph.
    """
    from bpformat.cli.query_output import write_query_output
    from bpformat.cli.row_output import iter_neighbors

    write_query_output(iter_neighbors, options)


def _run_decode(options: Namespace) -> None:
    """Decode the stored rows to feature values, with their ids, labels and kept columns.

    A value is exact if --lossless stored it. Any other is the most probable category, or the median, within the bounds
    of the row's code, and is empty if no tree tested it.
    """
    from bpformat.cli.query_output import write_query_output
    from bpformat.cli.row_output import iter_decoded_rows

    write_query_output(iter_decoded_rows, options)


def _run_export(options: Namespace) -> None:
    """Write the exactly stored columns: for a lossless file, its source table."""
    from bpformat.cli.row_output import write_export

    write_export(options)
