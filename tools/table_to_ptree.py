"""Build a probability tree from a table: python tools/table_to_ptree.py TABLE -o FILE.ptree [OPTIONS]"""

import sys

from bpformat.cli import main

if __name__ == "__main__":
    sys.exit(main(["ptree", "fit", *sys.argv[1:]]))
