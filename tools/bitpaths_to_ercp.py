"""Losslessly convert a compressed table to HDF5 with its ERCP matrix."""

import sys

from conversion import run_conversion

if __name__ == "__main__":
    sys.exit(run_conversion(__doc__, "ercp"))
