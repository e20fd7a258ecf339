"""Arguments that several commands share, and their parsing. Flags have the names of the Python options."""

import argparse
import fnmatch
import json
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from bpformat._utils.filesystem import require_not_an_input
from bpformat._utils.storage import resolve_urls
from bpformat.errors import InputError
from bpformat.typing import FOREST_KINDS, METRICS, MISSING_LABELS, PREDICTORS, TABLE_FORMATS, TASKS, WEIGHTS, ColumnName

if TYPE_CHECKING:
    from bpformat.tables.table import Table

type Commands = argparse._SubParsersAction[Any]
type Handler = Callable[[argparse.Namespace], None]

_PATH_OPTIONS = {"file", "files", "forest", "holdout", "ids_from", "output", "plot", "sample", "source", "table"}
_READ_OPTIONS = ("format", "header", "sep", "quoting", "decimal", "encoding", "na", "date_format", "sheet")


def add_command(commands: Commands, name: str, handler: Handler, has_paths: bool = True) -> argparse.ArgumentParser:
    """Add a command whose help text is the docstring of `handler`."""
    description = handler.__doc__ or ""
    parser = commands.add_parser(name, help=description.partition("\n")[0], description=description)
    parser.set_defaults(handler=handler)
    if has_paths:
        add_storage_options(parser)
    return parser


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    """Add the argument that `resolve_path_options` reads."""
    add_list(
        parser.add_argument_group("object storage"),
        "--storage-options",
        help="the fsspec options of URLs, such as endpoint_url=URL anon=true, or a JSON object",
        metavar="NAME=VALUE",
    )


def resolve_path_options(options: argparse.Namespace) -> None:
    """Replace each URL by a location, which carries the storage options and prints without credentials."""
    storage_options: dict[str, object] = {}
    for text in getattr(options, "storage_options", None) or ():
        name, _, value = text.partition("=")
        try:
            if name.isidentifier() and value:
                is_json = value.lower() in ("true", "false") or value.startswith("{")
                storage_options[name] = (
                    json.loads(value if value.startswith("{") else value.lower()) if is_json else value
                )
            else:
                storage_options |= dict(json.loads(text).items())
        except ValueError, AttributeError:  # The message must not quote the text.
            raise InputError("--storage-options takes NAME=VALUE pairs or a JSON object.") from None
    for name in vars(options).keys() & _PATH_OPTIONS:
        setattr(options, name, resolve_urls(getattr(options, name), storage_options))


def add_list(parser: argparse._ActionsContainer, *flags: str, help: str, metavar: str = "COLUMN") -> None:
    parser.add_argument(*flags, action="extend", nargs="+", metavar=metavar, help=help)


def add_table(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    """Add the arguments that `open_table` reads."""
    parser.add_argument(
        "table",
        metavar="TABLE",
        nargs=nargs,
        help="a file (CSV, Parquet, xlsx, ...), directory or glob; - for standard input",
    )
    group = parser.add_argument_group("reading the table")
    group.add_argument("--format", choices=TABLE_FORMATS, help="default: by the suffix, or else by the contents")
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row is a header")
    group.add_argument("--header-row", dest="header", type=int, metavar="N", help="the header's 0-based row index")
    add_list(group, "--names", help="column names", metavar="NAME")
    group.add_argument("--sep", type=lambda text: text.replace("\\t", "\t"), help="the field delimiter")
    group.add_argument("--quoting", action=argparse.BooleanOptionalAction, help='whether " encloses a cell')
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal separator: . or ,")
    group.add_argument("--encoding", help="the encoding of a text file; default: UTF-8")
    add_list(group, "--na", help="additional strings that mean missing", metavar="TEXT")
    group.add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add_list(group, "--categorical", help="columns to treat as categorical even if they are numeric")
    group.add_argument("--sheet", help="a workbook's sheet, by name or 0-based index")
    add_list(group, "--key", help="the arrays to read from an HDF5 or npz file", metavar="NAME")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=".csv, .tsv, .parquet, .feather or .xlsx; default: CSV on standard output",
    )
    parser.add_argument(
        "--no-escape-formulas",
        dest="escape_formulas",
        action="store_false",
        help="in CSV and TSV, do not prefix an apostrophe to text such as =1+1",
    )
    add_overwrite(parser)


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core")


def add_vote_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("-k", "--k", type=int, help="the number of neighbors")
    parser.add_argument("--metric", choices=METRICS)
    parser.add_argument("--weights", choices=WEIGHTS)


def add_missing_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--missing-labels", choices=MISSING_LABELS, help="default: keep in a lossless file, and otherwise error"
    )


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `parse_training_options` reads."""
    roles = parser.add_argument_group("column roles (names, comma-separated lists, or globs)")
    add_list(roles, "-t", "--target", help="the columns to predict; without one, the file supports only search")
    roles.add_argument("--task", choices=TASKS, help="default: inferred from the labels")
    roles.add_argument("--id", metavar="COLUMN", help="unique keys; default: rows are numbered from 0")
    add_list(roles, "--keep", help="not features, but stored exactly and returned with neighbors")
    add_list(roles, "--drop", help="columns to ignore")
    group = parser.add_argument_group("forest and query defaults")
    group.add_argument("--forest", metavar="KIND", help=f"{', '.join(FOREST_KINDS)}, or a file whose forest to reuse")
    group.add_argument("--trees", type=int, help="default: 50")
    group.add_argument("--depth", type=int, help="default: 8")
    group.add_argument("--ratio", type=float, help="select the trees by the paper's 32 * features / (trees * depth)")
    add_list(group, "--class-weight", help="balanced, or weights such as yes=5", metavar="WEIGHT")
    group.add_argument("--tune", action="store_true", help="select the omitted options on validation rows")
    group.add_argument("--tolerance", type=float, help="tune, and use the fewest bits within this of the best score")
    group.add_argument("--scoring", help="the name of a scikit-learn scorer; default: accuracy or r2")
    group.add_argument("--seed", type=int)
    group.add_argument("--predictor", choices=PREDICTORS, help="default: knn, unless tuned")
    add_vote_options(group)


def open_table(options: argparse.Namespace) -> "Table":
    from bpformat.tables.read import read_table

    names, key = split_commas(options.names) or None, split_commas(options.key) or None
    table = read_table(options.table, **select_options(options, *_READ_OPTIONS), names=names, key=key)
    require_not_an_input(getattr(options, "output", None), table.source_paths)
    table.categorical = expand_columns(options.categorical, table.names)
    return table


def parse_training_options(options: argparse.Namespace, table: "Table") -> dict[str, Any]:
    """Return keyword arguments for `compress` or `evaluate`."""
    from bpformat.api.sources import open_dataset_source

    parsed = select_options(
        options, "task", "id", "forest", "trees", "depth", "ratio", "seed", "k", "metric", "weights"
    )
    parsed |= select_options(options, "predictor", "tune", "tolerance", "scoring")
    for role, patterns in select_options(options, "target", "keep", "drop").items():
        parsed[role] = expand_columns(patterns, table.names)
    if options.forest not in (None, *FOREST_KINDS) and (not isinstance(options.forest, str) or "." in options.forest):
        parsed["forest"] = open_dataset_source(options.forest).open_row_source().metadata.model
    if options.class_weight == ["balanced"]:
        parsed["class_weight"] = "balanced"
    elif options.class_weight:
        pairs = parse_pairs(split_commas(options.class_weight))
        parsed["class_weight"] = {name: parse_number(weight) for name, weight in pairs.items()}
    return parsed


def select_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that were passed."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def split_commas(values: Iterable[str] | None) -> list[str]:
    return [item for value in values or () for item in value.split(",")]


def expand_columns(patterns: Iterable[str] | None, names: Sequence[ColumnName]) -> list[ColumnName]:
    """Expand names, comma-separated lists and globs to column names. An unknown name is returned unchanged."""
    by_text, columns = {str(name): name for name in names}, list[ColumnName]()
    for value in patterns or ():
        for pattern in [value] if value in by_text else value.split(","):
            matches = (
                [pattern] if pattern in by_text else [text for text in by_text if fnmatch.fnmatchcase(text, pattern)]
            )
            columns += [by_text[text] for text in matches] or [pattern]
    return list(dict.fromkeys(columns))


def parse_pairs(assignments: Iterable[str] | None) -> dict[str, str]:
    pairs = {}
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not (name and separator):
            raise InputError(f"Expected NAME=VALUE, got {assignment!r}.")
        pairs[name] = value
    return pairs


def parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"Expected a number, got {text!r}.") from None
