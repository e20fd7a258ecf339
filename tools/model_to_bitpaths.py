"""Compress a table with the trees of a fitted model.

Loading a joblib or pickle file runs the code in it, so pass only one that you trust.
"""

import sys
from argparse import Namespace
from pathlib import Path

from conversion import create_parser

import bpformat as bp
from bpformat import cli
from bpformat._utils.optional import import_extra
from bpformat.cli import arguments
from bpformat.cli.formatting import LOSSY_WARNING, format_summary
from bpformat.typing import LAYOUTS

MODEL_FORMATS = ".joblib, .pkl or .pickle; XGBoost's .json or .ubj; or LightGBM's .txt"


def load_model(path: Path) -> object:
    """Select the loader by suffix, so that only a file with a pickle suffix is unpickled."""
    path.stat()  # Reports a missing file as an OSError.
    if (suffix := path.suffix.lower()) in (".joblib", ".pkl", ".pickle"):
        from joblib import load
    elif suffix in (".json", ".ubj", ".txt"):
        library = "lightgbm" if suffix == ".txt" else "xgboost"
        booster_class = import_extra(library, library).Booster

        def load(path: Path) -> object:
            return booster_class(model_file=path)
    else:
        raise bp.InputError(f"{path} has an unknown suffix; expected {MODEL_FORMATS}.", path=path)
    try:
        return load(path)
    except Exception as error:  # Unpickling can raise anything.
        cause = str(error).partition("\n")[0]
        raise bp.InputError(
            f"{path} cannot be loaded ({type(error).__name__}: {cause}); expected {MODEL_FORMATS}.", path=path
        ) from None


def compress_with_model(options: Namespace) -> None:
    if options.forest is not None:
        raise bp.InputError("MODEL is the forest; omit --forest.")
    table = arguments.open_table(options)
    compress_options = arguments.parse_training_options(options, table)
    compress_options |= arguments.select_options(options, "layout", "overwrite", "threads")
    with bp.compress(table, options.output, forest=load_model(options.model), **compress_options) as dataset:
        print(format_summary(dataset.info()), LOSSY_WARNING, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    parser = create_parser(__doc__, compress_with_model)
    parser.add_argument("model", metavar="MODEL", type=Path, help=MODEL_FORMATS)
    arguments.add_table(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write")
    parser.add_argument("--layout", choices=LAYOUTS, help="default: mapped, or inferred from the suffix")
    arguments.add_training_options(parser)
    sys.exit(cli.run_command(parser))
