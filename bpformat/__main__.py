import sys

from bpformat.cli import main

sys.exit(main())
