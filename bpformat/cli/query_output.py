"""The dataset that a query command reads, and the table that it writes."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from bpformat._utils.filesystem import require_not_an_input
from bpformat.api.sources import create_engine, list_file_paths, open_dataset_source
from bpformat.query.engine import QueryEngine
from bpformat.shards.cluster import connect_client
from bpformat.tables.io.delimited_writer import Frame
from bpformat.tables.io.writers import write_frames


@contextmanager
def open_engine(options: Namespace) -> Iterator[QueryEngine]:
    with (
        connect_client(options.scheduler) as client,
        closing(open_dataset_source(options.file, options.threads, is_remote=client is not None)) as file,
    ):
        require_not_an_input(options.output, list_file_paths(file))
        yield create_engine(file, client)


def write_query_output(iter_frames: Callable[[QueryEngine, Namespace], Iterable[Frame]], options: Namespace) -> None:
    with open_engine(options) as engine:
        write_output(iter_frames(engine, options), options)


def write_output(frames: Iterable[Frame], options: Namespace) -> None:
    write_frames(frames, options.output, overwrite=options.overwrite, escape_formulas=options.escape_formulas)
