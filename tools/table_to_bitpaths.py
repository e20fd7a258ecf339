"""Compress a table: python tools/table_to_bitpaths.py TABLE -t COLUMN -o FILE.bitpaths [OPTIONS]"""

import sys

from bpformat.cli import main

if __name__ == "__main__":
    sys.exit(main(["compress", *sys.argv[1:]]))
