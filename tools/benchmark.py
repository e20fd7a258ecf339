"""Benchmark bpformat against other libraries: python tools/benchmark.py DATA_DIRECTORY [TOPIC ...]

DATA_DIRECTORY contains tables as Parquet files with the labels in the column `target`. Each module of `benchmarks/`
is a topic. A topic skips the tables that are not in DATA_DIRECTORY.
"""

import argparse
import importlib
import pkgutil
import tempfile
import warnings
from pathlib import Path

import benchmarks

import bpformat as bp


def main():
    topics = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    modules = {topic: importlib.import_module(f"benchmarks.{topic}") for topic in topics}
    default_topics = [topic for topic, module in modules.items() if not getattr(module, "IS_SLOW", False)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA_DIRECTORY")
    parser.add_argument(
        "topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(topics)}; default: {' '.join(default_topics)}"
    )
    parser.add_argument("--threads", type=int, default=1, help="thread count for every library (default: 1)")
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="tables to use instead of each topic's defaults")
    options = parser.parse_args()
    if unknown_topics := set(options.topics) - set(topics):
        parser.error(f"TOPIC must be one of {', '.join(topics)}, got {min(unknown_topics)!r}")
    warnings.simplefilter("ignore", bp.Notice)
    for topic in options.topics or default_topics:
        print(f"\n## {modules[topic].__doc__.splitlines()[0].removesuffix('.')}")
        with tempfile.TemporaryDirectory() as temporary_directory:
            context = benchmarks.BenchmarkContext(
                options.data_directory, Path(temporary_directory), options.threads, options.tables
            )
            modules[topic].run_benchmark(context)


if __name__ == "__main__":
    main()
