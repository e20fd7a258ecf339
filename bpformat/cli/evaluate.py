"""The `evaluate` command."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from bpformat._utils.atomic_write import require_writable
from bpformat._utils.optional import import_extra
from bpformat.cli import arguments
from bpformat.errors import InputError
from bpformat.typing import StrPath

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".feather", ".xlsx")
_FIGURE_SUFFIXES = (".pdf", ".png", ".svg")


def register_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, "evaluate", _run_evaluate)
    arguments.add_table(parser)
    arguments.add_training_options(parser)
    parser.add_argument("--folds", type=int, metavar="N", help="default: 10")
    parser.add_argument("--groups", metavar="COLUMN", help="rows with the same value stay in one fold")
    arguments.add_list(
        parser,
        "--methods",
        help="any of baseline, knn, forest, ercp, bitpaths, boosting, decoded; default: all",
        metavar="NAME",
    )
    parser.add_argument("--plot", metavar="FILE", help="also plot score against size to this .pdf, .png or .svg")
    arguments.add_output(parser)
    arguments.add_threads(parser)


def _run_evaluate(options: Namespace) -> None:
    """Cross-validate Bitpaths on a table against other models, and gradient boosting on decoded rows."""
    from bpformat._utils.plotting import save_figures
    from bpformat.evaluation import evaluate, score_by_size
    from bpformat.evaluation.drawing import plot
    from bpformat.evaluation.folds import load_into_memory, suppress_notices
    from bpformat.tables.io.writers import write_frames

    output = None if options.output == "-" else options.output
    _validate_output_path(output, _TABLE_SUFFIXES, options.overwrite)
    _validate_output_path(options.plot, _FIGURE_SUFFIXES, options.overwrite)
    table = arguments.open_table(options)
    settings: dict[str, Any] = (
        {"target": None}
        | arguments.parse_training_options(options, table)
        | arguments.select_options(options, "folds", "groups", "threads")
    )
    if options.plot:
        import_extra("matplotlib", "plot")
        if not isinstance(settings.get("forest", ""), str):
            raise InputError("--plot varies the number of trees, which a fitted forest fixes; omit one of them.")
        table = load_into_memory(table)  # Standard input can be read only once.
    methods: dict[str, Any] = {"methods": arguments.split_commas(options.methods)} if options.methods else {}
    result = evaluate(table, **settings, **methods)
    print(f"The score is {result.attrs['scoring']}.", file=sys.stderr)
    summary = result.round(4).reset_index()
    if output is None and sys.stdout.isatty():
        print(summary.astype(object).where(summary.notna(), "").set_index("method").T.to_string())
    else:
        write_frames([summary], output, overwrite=options.overwrite, escape_formulas=options.escape_formulas)
    if options.plot:
        is_tuned = options.tune or options.tolerance is not None
        settings.update(tune=is_tuned, trees=None, ratio=None, tolerance=None)
        with suppress_notices():
            curve = score_by_size(table, **settings)
        save_figures([plot(curve, result)], options.plot, options.overwrite)


def _validate_output_path(path: StrPath | None, suffixes: tuple[str, ...], overwrite: bool) -> None:
    """Fail before the evaluation runs rather than after it."""
    if path is None:
        return
    if Path(path).suffix.lower() not in suffixes:
        raise InputError(f"{path} has an unknown suffix; expected one of {', '.join(suffixes)}.")
    require_writable(path, overwrite=overwrite)
