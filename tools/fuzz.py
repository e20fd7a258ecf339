"""Corrupt a small file of each kind, and report every incorrect result and every exception that is not a `bp.Error`.

    python tools/fuzz.py bytes      every truncation, and a change to every byte
    python tools/fuzz.py forged     seeded structural mutations, with valid checksums
    python tools/fuzz.py guided     the same mutations, chosen by atheris (pip install atheris)

Kernels are compiled with bounds checking, in a fresh cache unless NUMBA_CACHE_DIR is set. A hang ends the run.
"""

import argparse
import faulthandler
import importlib
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tests.corruption.harness import FuzzTarget

type Case = tuple[str, *tuple[object, ...]]
"""The name of a `FuzzTarget` method, followed by its arguments."""

_ROOT = Path(__file__).parents[1]
_TIMEOUT_SECONDS = 120
_PARSER_MODULE_PREFIXES = (
    "container",
    "forest.structure",
    "layouts",
    "probability",
    "tables.buffers",
    "tables.feature",
    "tables.field",
    "tables.schema",
    "tables.source_types",
)


def run_cases(target: "FuzzTarget", cases: Iterable[Case], failure_locations: set[str]) -> Counter[str]:
    """Run `cases` and count their outcomes. Print the first failure at each source location."""
    counts = Counter[str]()
    for method, *arguments in cases:
        faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
        try:
            counts["rejected" if getattr(target, method)(*arguments) else "accepted"] += 1
        except Exception as error:
            counts["FAILED"] += 1
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame[0]]
            location = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
            if location not in failure_locations:
                failure_locations.add(location)
                print(f"{target.kind} {method}{tuple(arguments)}: {error!r:.200} at {location}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    return counts


def iter_cases(target: "FuzzTarget", mode: str, seconds: float, seed: int) -> Iterator[Case]:
    rng, offsets, deadline = random.Random(seed), range(len(target.original_bytes)), time.monotonic() + seconds
    if mode == "bytes":
        yield from (("truncate_file", offset) for offset in offsets)
        yield from (("flip_bits", offset, rng.randrange(1, 256)) for offset in offsets)
    else:
        while time.monotonic() < deadline:
            yield "mutate_structure", rng.randbytes(rng.choice([6, 6, 12]))


def run_atheris(targets: list["FuzzTarget"], seconds: float, seed: int, failure_locations: set[str]) -> None:
    import atheris

    def run_input(data: bytes) -> None:
        if data:
            run_cases(targets[data[0] % len(targets)], [("mutate_structure", data[1:])], failure_locations)

    options = [f"-max_total_time={seconds:.0f}", f"-seed={seed + 1}", "-max_len=25", "-len_control=0"]
    atheris.Setup([sys.argv[0], *options], run_input)
    atheris.Fuzz()


def import_parser_modules() -> Iterator[ModuleType]:
    """Import the modules that parse files. Kernels must keep their bytecode, so modules with kernels are skipped."""
    for path in _ROOT.glob("bpformat/**/*.py"):
        name = ".".join(path.relative_to(_ROOT).with_suffix("").parts)
        has_kernels = any(word in path.read_text(encoding="utf-8") for word in ("_utils.jit", "numba"))
        if name.removeprefix("bpformat.").startswith(_PARSER_MODULE_PREFIXES) and not has_kernels:
            yield importlib.import_module(name.removesuffix(".__init__"))


def instrument_parsers() -> None:
    """Enable atheris's branch coverage in every function and method of the parser modules."""
    import atheris

    for module in import_parser_modules():
        definitions = [
            value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__
        ]
        members = [member for value in definitions if isinstance(value, type) for member in vars(value).values()]
        for value in definitions + members:
            function = getattr(value, "__func__", None) or getattr(value, "func", value)
            if hasattr(function, "__code__") and function.__code__.co_filename == module.__file__:
                atheris.instrument_func(function)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["bytes", "forged", "guided"])
    parser.add_argument("kinds", nargs="*", help="kinds of file (default: all)")
    parser.add_argument("--seconds", type=float, default=60, help="per kind in forged mode, in total in guided mode")
    parser.add_argument("--seed", type=int, default=0)
    options, failure_locations = parser.parse_args(), set[str]()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["NUMBA_BOUNDSCHECK"] = "1"
        os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(directory, "cache")))
        sys.path.insert(0, str(_ROOT))
        faulthandler.enable()
        warnings.simplefilter("ignore")
        from tests.corruption.harness import FuzzTarget
        from tests.corruption.samples import KINDS

        targets = (FuzzTarget(kind, Path(directory)) for kind in options.kinds or KINDS)
        if options.mode == "guided":
            instrument_parsers()
            run_atheris(list(targets), options.seconds, options.seed, failure_locations)
        for target in targets:
            cases = iter_cases(target, options.mode, options.seconds, options.seed)
            counts = run_cases(target, cases, failure_locations)
            print(f"{target.kind}, {len(target.original_bytes)} bytes: {dict(counts)}", flush=True)
    return bool(failure_locations)


if __name__ == "__main__":
    sys.exit(main())
