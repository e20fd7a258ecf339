"""Losslessly convert an HDF5 file that bpformat wrote to a .bitpaths file."""

import sys

from conversion import run_conversion

if __name__ == "__main__":
    sys.exit(run_conversion(__doc__, "mapped", "archive"))
