"""Requests and bytes that reading by URL takes.

The S3 client reads synthetic files from a server on 127.0.0.1 that answers ranged GET requests as S3 does. The counts
do not depend on the hardware. It needs the dev extra and 3 GB of temporary space.
"""

import logging
import os
import shutil
import threading

import numpy as np
import pandas as pd

import bpformat as bp
from benchmarks import print_header, print_row
from bpformat.api.read import read_info

IS_SLOW = True

ROW_COUNT = 5_000_000
CHUNK_ROWS = 250_000
KEPT_COLUMNS = [f"kept_{index}" for index in range(26)]


def run_benchmark(context):
    directory, sizes = context.temporary_directory, []
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", BPFORMAT_CACHE_DIR=str(directory / "cache"))
    server = start_server(directory, sizes)
    storage_options = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{server.port}"}

    def report(label, name, function, *, is_cached=False):
        if not is_cached:
            shutil.rmtree(directory / "cache", ignore_errors=True)
        sizes.clear()
        function(f"s3://bucket/{name}", storage_options=storage_options)
        file_size = (directory / name).stat().st_size
        print_row(
            label,
            name,
            f"{file_size / 1e6:,.0f}",
            len(sizes),
            f"{sum(sizes) / 1e3:,.0f}",
            f"{sum(sizes) / file_size:.3%}",
        )

    def call_method(name, *arguments, **keywords):
        return lambda url, **options: getattr(bp.open(url, **options), name)(*arguments, **keywords)

    options = {"target": "label", "trees": 10, "threads": context.threads}
    search = call_method("kneighbors", next(iter_chunks([]))[:10])
    print_header("Operation", "File", "File, MB", "Requests", "Downloaded, KB", "Of the file")
    bp.compress(iter_chunks([]), directory / "archive", lossless=True, layout="archive", **options).close()
    report("`info`", "archive", read_info)
    for label, first_id in ("100 rows in one chunk", 2_500_000), ("100 rows in two chunks", 25 * (3 << 15) - 50):
        report(label, "archive", call_method("to_arrow", ids=range(first_id, first_id + 100)))
    bp.compress(iter_chunks(KEPT_COLUMNS), directory / "mapped", keep=KEPT_COLUMNS, **options).close()
    report("`info`", "mapped", read_info)
    report("One column", "mapped", call_method("to_arrow", KEPT_COLUMNS[0]))
    report("First search", "mapped", search)
    report("Search after opening it again", "mapped", search, is_cached=True)
    bp.convert(directory / "mapped", directory / "hdf5", layout="hdf5", threads=context.threads).close()
    report("`info`", "hdf5", read_info)
    server.shutdown()


def iter_chunks(kept_columns):
    rng = np.random.default_rng(0)
    for _ in range(ROW_COUNT // CHUNK_ROWS):
        features = pd.DataFrame(rng.normal(size=(CHUNK_ROWS, 3)).round(3), columns=["a", "b", "c"])
        kept = {name: rng.normal(size=CHUNK_ROWS) for name in kept_columns}
        yield features.assign(label=features["a"] + features["b"] > 0, **kept)


def start_server(directory, sizes):
    """Serve the files of `directory`, and append the size of each response to `sizes`."""
    from werkzeug.serving import make_server
    from werkzeug.utils import send_file
    from werkzeug.wrappers import Request

    @Request.application
    def send_range(request):
        response = send_file(directory / request.path.rpartition("/")[2], request.environ)
        sizes.append(response.content_length)
        return response

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, send_range, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
