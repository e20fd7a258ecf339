"""Argument parsers and file handling shared by the conversion scripts."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import bpformat as bp
from bpformat import cli
from bpformat._utils.storage import to_location
from bpformat.api.sources import open_dataset_source
from bpformat.cli import arguments
from bpformat.cli.formatting import format_summary

if TYPE_CHECKING:
    from bpformat.core.row_source import RowSource


def create_parser(description: str | None, handler: arguments.Handler) -> argparse.ArgumentParser:
    parser = cli.Parser(description=description)
    parser.set_defaults(handler=handler)
    arguments.add_overwrite(parser)
    arguments.add_threads(parser)
    arguments.add_storage_options(parser)
    return parser


def create_conversion_parser(description: str | None, handler: arguments.Handler) -> argparse.ArgumentParser:
    parser = create_parser(description, handler)
    parser.add_argument("source", metavar="SOURCE", help="a compressed table, in any layout")
    parser.add_argument("output", metavar="FILE", help="the file to write")
    return parser


def run_conversion(description: str | None, *layouts: str) -> int:
    """Run a script that converts to one of `layouts`, by default the first, and return its exit status."""
    parser = create_conversion_parser(description, _convert_file)
    parser.set_defaults(layout=layouts[0])
    if len(layouts) > 1:
        parser.add_argument("--layout", choices=layouts, help=f"default: {layouts[0]}")
    return cli.run_command(parser)


def _convert_file(options: argparse.Namespace) -> None:
    write_options = arguments.select_options(options, "layout", "overwrite", "threads")
    with bp.convert(options.source, options.output, **write_options) as dataset:
        print(format_summary(dataset.info()), file=sys.stderr)


@contextlib.contextmanager
def open_export(options: argparse.Namespace) -> Iterator["RowSource"]:
    """Yield the source's rows, unless the output would replace the source."""
    with contextlib.closing(open_dataset_source(options.source, options.threads)) as source_file:
        if to_location(options.output).resolve() == source_file.path.resolve():
            raise bp.InputError(
                f"{options.output} is the source, whose forest would be lost; choose another path.", path=options.output
            )
        yield source_file.open_row_source()
