"""Helpers shared by the benchmark topics.

A topic is a module that defines `run_benchmark(context)`. If it sets `IS_SLOW`, it runs only when requested by name.
"""

import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

_NOISY_CHUNK_ROWS = 500_000
_MAX_UNJITTERED_DISTINCT_VALUES = 50


@dataclass
class BenchmarkContext:
    """The command-line options, and a temporary directory for one topic."""

    data_directory: Path
    temporary_directory: Path
    threads: int
    requested_tables: list[str] | None

    def iter_tables(self, *default_names):
        """Yield `(name, table)` for each available table. Covertype gets the paper's target: class 2 or not."""
        for name in self.requested_tables or default_names:
            if (path := find_table(self.data_directory, name)) is None:
                print(f"({name} is not in {self.data_directory})", file=sys.stderr)
                continue
            table = pd.read_parquet(path)
            yield name, table.assign(target=table["target"] == 2) if name == "covertype" else table


def find_table(directory, name):
    """Return the path of `name`.parquet at any depth under `directory`, or None."""
    return next(directory.glob(f"**/{name}.parquet"), None)


def time_call(function, /, *arguments, **keywords):
    """Call `function` once, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def measure_min_seconds(*functions, repeats=3):
    """Return each function's minimum time after one warm-up call: a list, or a float for a single function.

    The calls are interleaved, so that a period of system noise affects all functions equally.
    """
    timings = [[] for _ in functions]
    for _ in range(1 + repeats):
        for function_timings, function in zip(timings, functions, strict=True):
            function_timings.append(time_call(function)[0])
    minimums = [min(function_timings[1:]) for function_timings in timings]
    return minimums if len(minimums) > 1 else minimums[0]


def run_script(script, *arguments, environment=None):
    """Run `script` in a new interpreter, and return the elapsed seconds and its standard output."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    seconds, process = time_call(
        subprocess.run, command, check=True, stdout=subprocess.PIPE, text=True, env=environment
    )
    return seconds, process.stdout


def get_peak_memory_bytes():
    """Return the peak resident set size of this process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def print_header(*names):
    """Start a Markdown table."""
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def format_ratio(value):
    return f"{value:.1f}x" if value < 100 else f"{value:,.0f}x"


def encode_numeric(table):
    """Return a float32 feature matrix, with non-numeric columns as ordinal codes, and the labels."""
    features = table.drop(columns="target")
    codes = {name: pd.factorize(features[name], sort=True)[0] for name in features.select_dtypes(exclude="number")}
    return np.ascontiguousarray(features.assign(**codes), np.float32), table["target"].to_numpy()


def iter_noisy_chunks(table, row_count, seed=0):
    """Yield `row_count` rows sampled from `table`, in chunks.

    High-cardinality integer columns get Gaussian noise, so that few rows are duplicates.
    """
    rng = np.random.default_rng(seed)
    features = table.drop(columns="target").select_dtypes("integer")
    noise_scales = features.loc[:, features.nunique() > _MAX_UNJITTERED_DISTINCT_VALUES].std() / 10
    for start in range(0, row_count, _NOISY_CHUNK_ROWS):
        chunk = table.take(rng.integers(len(table), size=min(_NOISY_CHUNK_ROWS, row_count - start)))
        noisy_columns = {
            name: chunk[name] + (rng.normal(size=len(chunk)) * scale).astype(np.int32)
            for name, scale in noise_scales.items()
        }
        yield chunk.assign(**noisy_columns)
