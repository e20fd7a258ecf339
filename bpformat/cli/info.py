"""The `info` and `verify` commands."""

import json
from argparse import Namespace

from bpformat.api.read import read_info, verify
from bpformat.cli import arguments
from bpformat.cli.formatting import format_columns, format_info


def register_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, "info", _run_info)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--columns", action="store_true", help="describe each column and what the codes retain")

    parser = arguments.add_command(commands, "verify", _run_verify)
    parser.add_argument("files", metavar="FILE", nargs="+")


def _run_info(options: Namespace) -> None:
    """Describe a file: its settings, the sizes of its components, and its compression ratios."""
    info, retention = read_info(options.file), None
    if options.columns:
        from bpformat.api.dataset import Dataset

        with Dataset(options.file) as dataset:
            retention = dataset.retention()
    if options.json:
        columns = (
            {} if retention is None else {"columns": retention.to_dict("index"), "source_columns": info["columns"]}
        )
        print(json.dumps({**info, **columns}, indent=2, default=str))
        return
    print(format_info(info))
    if retention is not None:
        print(f"\n{format_columns(info)}")
        print("\nFractions of rows in which a column is pinned exactly, only bounded, and untested:")
        print(retention.rename_axis(None).to_string(float_format="{:.1%}".format))


def _run_verify(options: Namespace) -> None:
    """Check every checksum and structural invariant of each file."""
    for path in options.files:
        verify(path)
        print(f"{path}: ok")
