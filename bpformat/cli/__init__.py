"""The `bpformat` command. Each subcommand imports its dependencies when it runs, so `--help` and `info` start fast."""

import argparse
import atexit
import gc
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from bpformat._utils.filesystem import require_not_an_input
from bpformat._utils.progress import enable_progress
from bpformat._utils.validation import to_list
from bpformat._utils.version import __version__
from bpformat.cli import checks, demo, evaluate, info, ptree, query, update, warmup, write
from bpformat.cli.arguments import resolve_path_options
from bpformat.errors import Error, Notice

_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_QUOTED_TEXT = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PYTHON_OPTION = re.compile(
    rf"{_QUOTED_TEXT}|\b(?P<flag>header|lossless|quoting|replace)=(?P<value>True|False|\d+)|(?<= )"
    r"(?P<name>categorical|date_format|decimal|drop|encoding|forest|id|keep|key|lossless|missing_labels|na|names|sep|sheet|target|task|where)"
    r"=(?=(?P<next>.?))"
)


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        if re.search("required: .*(FILE|TABLE)", message):
            message += " (before any option that takes several values)"
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # The collections at exit would traverse every imported module.
    parser = Parser(prog="bpformat", description="Compress a table into the path bits of a forest, and query it.")
    parser.add_argument("--version", action="version", version=f"bpformat {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (write, query, checks, update, info, evaluate, ptree, demo, warmup):
        module.register_commands(commands)
    return run_command(parser, argv)


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Call the parsed `handler` and return the exit status. An expected error prints one line, not a traceback."""
    options = parser.parse_args(argv)
    try:
        with enable_progress(), warnings.catch_warnings():
            warnings.simplefilter("default", Notice)
            warnings.showwarning = _print_warning
            resolve_path_options(options)
            require_not_an_input(getattr(options, "output", None), to_list(getattr(options, "table", None)))
            options.handler(options)
    except BrokenPipeError:  # The consumer, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except FileExistsError as error:
        return _report_error(f"{error.filename} exists; choose another path, or pass --overwrite.")
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except Error as error:
        return _report_error(_translate_options(str(error), error.path))
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return 0


def _report_error(message: str) -> int:
    print("bpformat:", " ".join(message.splitlines()), file=sys.stderr)
    return 1


def _print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print("bpformat: note:", _translate_options(str(message)), file=sys.stderr)


def _translate_options(message: str, path: str | None = None) -> str:
    """Replace the Python options in a message by their command-line flags, except in quoted text and in `path`."""

    def format_flag(match: re.Match[str]) -> str:
        if flag := match["flag"]:
            return {"True": f"--{flag}", "False": f"--no-{flag}"}.get(match["value"], f"--header-row {match['value']}")
        if match["name"]:
            return f"--{match['name'].replace('_', '-')}{'' if match['next'] in ' ,.;)' else ' '}"
        return match[0]

    if path and "=" in path:
        return path.join(map(_translate_options, message.split(path)))
    return _PYTHON_OPTION.sub(format_flag, message)
