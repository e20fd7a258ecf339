"""The `compress` and `convert` commands."""

import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bpformat._utils.storage import RemotePath, to_location
from bpformat.cli import arguments
from bpformat.cli.formatting import LOSSY_WARNING, format_summary
from bpformat.errors import InputError
from bpformat.typing import LAYOUTS, StrPath

_OUTPUT_OPTIONS = ("layout", "overwrite", "threads")


def register_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, "compress", _run_compress)
    parser.epilog = f"Without --lossless: {LOSSY_WARNING}"
    arguments.add_table(parser, "+")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: the table's name with the suffix .bitpaths")
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="a Dask scheduler; the output is then a directory with one shard per table",
    )
    arguments.add_list(parser, "--metadata", help="your own key-value pairs, which info shows", metavar="NAME=VALUE")
    _add_lossless(parser, "store every column exactly, or only these features")
    arguments.add_missing_labels(parser)
    arguments.add_training_options(parser)
    _add_output_options(parser)

    parser = arguments.add_command(commands, "convert", _run_convert)
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("output", metavar="FILE")
    _add_lossless(parser, "retain the exact values of only these features")
    parser.add_argument(
        "--no-lossless", dest="lossless", action="store_false", default=None, help="drop the exact feature values"
    )
    _add_output_options(parser)


def _add_lossless(parser: ArgumentParser, help: str) -> None:
    parser.add_argument("--lossless", nargs="*", metavar="COLUMN", help=help)


def _add_output_options(parser: ArgumentParser) -> None:
    parser.add_argument("--layout", choices=LAYOUTS, help="mapped is the fastest to query, archive the smallest")
    arguments.add_overwrite(parser)
    arguments.add_threads(parser)


def _run_compress(options: Namespace) -> None:
    """Compress a table into one file that supports search and prediction.

    Several tables, or a directory or glob of tables, are read as one.
    """
    from bpformat.api.write import compress
    from bpformat.shards.cluster import connect_client

    paths = options.table
    if (options.scheduler or paths[1:]) and (pipes := list(filter(_is_pipe, paths))):
        raise InputError(f"{pipes[0]} can be read only once and by one process; save it as a file first.")
    table = arguments.open_table(options)
    stem = "" if paths == ["-"] else re.split(r"[.*?[]", to_location(paths[0]).absolute().name)[0]
    output_path = to_location(options.output or f"{stem or 'table'}.bitpaths")
    settings = arguments.parse_training_options(options, table) | arguments.select_options(
        options, "missing_labels", *_OUTPUT_OPTIONS
    )
    if options.lossless is not None:
        settings["lossless"] = arguments.expand_columns(options.lossless, table.names) or True
    with (
        connect_client(options.scheduler) as client,
        compress(
            table, output_path, metadata=arguments.parse_pairs(options.metadata), client=client, **settings
        ) as dataset,
    ):
        info = dataset.info()
        print(format_summary(info), file=sys.stderr)
        if any(column["role"] == "feature" and not column["lossless"] for column in info["columns"]):
            print(LOSSY_WARNING, file=sys.stderr)


def _is_pipe(path: StrPath) -> bool:
    return path == "-" or (not isinstance(path, RemotePath) and Path(path).is_fifo())


def _run_convert(options: Namespace) -> None:
    """Write a dataset in another layout, without loss unless an option drops exact values.

    Unless --layout or the suffix selects one, a mapped file becomes an archive and any other a mapped file.
    """
    from bpformat.api.dataset import Dataset
    from bpformat.api.write import convert

    settings = arguments.select_options(options, "lossless", *_OUTPUT_OPTIONS)
    if isinstance(options.lossless, list):
        with Dataset(options.source) as source:
            names = [column["name"] for column in source.info()["columns"]]
        settings["lossless"] = arguments.expand_columns(options.lossless, names) or True
    with convert(options.source, options.output, **settings) as dataset:
        print(format_summary(dataset.info()), file=sys.stderr)
