"""The `measure-drift`, `score-outliers` and `find-label-errors` commands. Each writes a table."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from bpformat.cli import arguments
from bpformat.cli.query import add_execution_arguments

if TYPE_CHECKING:
    import pandas as pd

    from bpformat.query.engine import QueryEngine


def register_commands(commands: arguments.Commands) -> None:
    arguments.add_table(_add_command(commands, "measure-drift", _run_measure_drift))
    arguments.add_table(_add_command(commands, "score-outliers", _run_score_outliers), "?")
    _add_command(commands, "find-label-errors", _run_find_label_errors)


def _add_command(commands: arguments.Commands, name: str, handler: arguments.Handler) -> ArgumentParser:
    parser = arguments.add_command(commands, name, handler)
    parser.add_argument("file", metavar="FILE", help="a file, or a directory of shards")
    add_execution_arguments(parser)
    return parser


def _run_measure_drift(options: Namespace) -> None:
    """Compare the distribution of each feature in a table with the stored one."""
    from bpformat.query.checks.drift import measure_drift

    def build_frame(engine: "QueryEngine") -> "pd.DataFrame":
        frame = measure_drift(engine.row_reader, arguments.open_table(options))
        return frame.rename(index=str).reset_index()

    _write_result(build_frame, options)


def _run_score_outliers(options: Namespace) -> None:
    """Score each row of a table by the fraction of stored rows that are less unusual.

    Without a table, score the stored rows.
    """
    import pandas as pd

    from bpformat.query.checks.outliers import score_new_rows, score_stored_rows

    def build_frame(engine: "QueryEngine") -> "pd.DataFrame":
        if options.table:
            return pd.DataFrame({"score": score_new_rows(engine, arguments.open_table(options))}).reset_index(
                names="row"
            )
        return pd.DataFrame({"id": engine.ids, "score": score_stored_rows(engine)})

    _write_result(build_frame, options)


def _run_find_label_errors(options: Namespace) -> None:
    """Rank the stored rows by how strongly their label disagrees with a cross-validated model."""
    from bpformat.query.checks.label_errors import find_label_errors

    _write_result(find_label_errors, options)


def _write_result(build_frame: Callable[["QueryEngine"], "pd.DataFrame"], options: Namespace) -> None:
    from bpformat.cli.query_output import write_query_output

    write_query_output(lambda engine, _: iter([build_frame(engine)]), options)
