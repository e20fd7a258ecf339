"""The `append`, `update-rows`, `delete` and `compact` commands."""

import codecs
import sys
from argparse import Namespace

from bpformat._utils.storage import to_location
from bpformat.api.read import read_info
from bpformat.cli import arguments
from bpformat.cli.formatting import format_summary
from bpformat.errors import InputError
from bpformat.typing import StrPath

_FILE_HELP = "a file in the mapped layout, or a directory of shards"


def register_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, "append", _run_append)
    parser.add_argument("file", metavar="FILE", help=_FILE_HELP)
    arguments.add_table(parser)
    arguments.add_list(parser, "-t", "--target", help="the label columns, if their names differ from the stored ones")
    parser.add_argument("--replace", action="store_true", help="replace the stored rows that have the same ids")
    arguments.add_missing_labels(parser)
    arguments.add_threads(parser)

    parser = arguments.add_command(commands, "update-rows", _run_update_rows)
    parser.add_argument("file", metavar="FILE", help=_FILE_HELP)
    arguments.add_table(parser)
    arguments.add_missing_labels(parser)
    arguments.add_threads(parser)

    parser = arguments.add_command(commands, "delete", _run_delete)
    parser.add_argument("file", metavar="FILE", help=_FILE_HELP)
    parser.add_argument("ids", metavar="ID", nargs="*")
    parser.add_argument("--ids-from", metavar="LIST", help="a UTF-8 file with one id per line; - for standard input")
    arguments.add_threads(parser)

    parser = arguments.add_command(commands, "compact", _run_compact)
    parser.add_argument("file", metavar="FILE", help=_FILE_HELP)
    arguments.add_list(parser, "--erase", help="categories of features to erase", metavar="CATEGORY")
    arguments.add_threads(parser)


def _run_append(options: Namespace) -> None:
    """Append a table's rows to a file or a directory of shards, encoded with its forest."""
    from bpformat.api.update import append

    table = arguments.open_table(options)
    target = arguments.expand_columns(options.target, table.names) or None
    ids = append(
        options.file,
        table,
        target=target,
        missing_labels=options.missing_labels,
        replace=options.replace,
        threads=options.threads,
    )
    info = read_info(options.file)
    id_range = f", with ids {ids[0]} to {ids[-1]}" if len(ids) and info["id"] is None else ""
    action = "added or replaced" if options.replace else "added"
    print(f"Rows {action}: {len(ids):,}{id_range}.", format_summary(info), sep="\n", file=sys.stderr)


def _run_update_rows(options: Namespace) -> None:
    """Set labels or kept columns by id, from a table with the id column and the columns to set."""
    from bpformat.api.update import update_rows

    table = arguments.open_table(options)
    update_rows(options.file, table, missing_labels=options.missing_labels, threads=options.threads)
    print(format_summary(read_info(options.file)), file=sys.stderr)


def _run_delete(options: Namespace) -> None:
    """Delete rows by id. Their bytes may remain in the file until compact."""
    from bpformat.api.update import delete

    if not options.ids and options.ids_from is None:
        raise InputError("No ids were given; list them after the file, or pass --ids-from.")
    delete(options.file, [*options.ids, *_read_lines(options.ids_from)], threads=options.threads)
    print(format_summary(read_info(options.file)), file=sys.stderr)


def _run_compact(options: Namespace) -> None:
    """Rewrite a file at its smallest and fastest, without the codes, labels and ids of deleted rows."""
    from bpformat.api.update import compact

    compact(options.file, erase=options.erase, threads=options.threads)
    print(format_summary(read_info(options.file)), file=sys.stderr)


def _read_lines(path: StrPath | None) -> list[str]:
    if path is None:
        return []
    data = sys.stdin.buffer.read() if path == "-" else to_location(path).read_bytes()
    try:
        return [line.decode() for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as UTF-8.", path=path) from None
