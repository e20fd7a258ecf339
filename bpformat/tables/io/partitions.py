"""Tables that consist of several partitions: the files of a directory, glob or list, or the items of an iterable."""

import copy
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from bpformat._utils.sorting import compute_natural_key
from bpformat._utils.storage import Location, RemotePath, resolve_url, to_location
from bpformat.errors import InputError
from bpformat.tables.arrays import from_numpy
from bpformat.tables.chunks import ArrowChunk, Chunk
from bpformat.tables.io.arrow import read_declared_types
from bpformat.tables.io.dispatch import open_table, translate_errors
from bpformat.tables.parsing.options import ReadOptions
from bpformat.tables.table import Partition, Table
from bpformat.typing import ColumnName, StrPath

_GLOB_WILDCARD = re.compile(r"[*?[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_files(locations: Sequence[StrPath], options: ReadOptions) -> Table:
    """Open files, directories and globs as one table. Only the first file is opened before the table is read."""
    partitions, paths = list_file_partitions(locations, options)
    openers = [partition.source for partition in partitions if callable(partition.source)]
    table = first_table = openers[0]()
    is_repeatable = first_table.is_repeatable and all(path.is_file() for path in paths)
    if openers[1:]:
        iter_later_tables = partial(_open_each, openers[1:])
        if first_table.omits_zeros:  # The width of a LIBSVM file depends on its rows.
            all_names = {name for table in (first_table, *iter_later_tables()) for name in table.names}
            table = replace(table, names=sorted(all_names, key=lambda name: compute_natural_key(str(name))))
        table = replace(
            concatenate_tables(first_table, iter_later_tables, table.names),
            display_name=f"The table of {first_table.display_name} and {len(paths) - 1} more",
            source_bytes=sum(path.stat().st_size for path in paths) if is_repeatable else None,
            is_repeatable=is_repeatable,
        )
    return replace(table, partitions=partitions if is_repeatable else (), source_paths=paths)


def list_file_partitions(locations: Sequence[StrPath], options: ReadOptions) -> tuple[list[Partition], list[Location]]:
    """List a partition and the path of each file, without the zero-byte files that writers leave for no rows."""
    if [os.fspath(location) for location in locations] == ["-"]:
        return [Partition("Standard input", partial(open_table, None, "Standard input", options))], []
    paths = [path for location in locations for path in list_files(location)]
    if not paths:
        directory = resolve_url(locations[0])
        raise InputError(f"{directory} contains no tables; pass a file, or a directory of files.", path=directory)
    paths = [path for path in paths if not path.is_file() or path.stat().st_size] or paths[:1]
    bases = [_get_base_directory(to_location(location).absolute()).parts for location in locations]
    root_depth = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*bases, strict=False))))
    names = [str(Path(*path.parts[root_depth:]) if root_depth else path) for path in paths]
    return [
        Partition(name, partial(_open_partition, path, name, options, constants))
        for path, name, constants in zip(paths, names, _parse_hive_columns(paths, root_depth, options), strict=True)
    ], paths


def list_files(location: StrPath) -> list[Location]:
    """Expand a directory or a glob to absolute paths, in natural order and without writers' metadata."""
    return _expand_path(to_location(location).absolute(), bool(_GLOB_WILDCARD.search(os.fspath(to_location(location)))))


def _expand_path(path: Location, may_be_glob: bool = False) -> list[Location]:
    if path.is_dir():
        matches = [child for child in path.iterdir() if not _is_metadata(child.name)]
    elif may_be_glob and not path.exists():
        base = _get_base_directory(path)
        depth = len(base.parts)
        is_explicit = any(map(_is_metadata, path.parts[depth:]))
        matches = [
            match
            for match in _expand_glob(base, path.parts[depth:])
            if is_explicit or not any(map(_is_metadata, match.parts[depth:]))
        ]
        if not matches:
            return [path]  # Opening it raises FileNotFoundError.
    else:
        return [path]
    matches.sort(key=lambda match: compute_natural_key(str(match)))
    return list(dict.fromkeys(file for match in matches for file in _expand_path(match)))


def _expand_glob(base: Location, pattern: Sequence[str]) -> Iterator[Location]:
    if isinstance(base, RemotePath):
        return base.glob(pattern)
    names = glob.glob(str(Path(*pattern)), root_dir=base, recursive=True)  # noqa: PTH207, to follow symlinks
    return (base / name for name in names)


def is_hive_directory(name: str) -> bool:
    return name.find("=") > 0


def concatenate_tables(
    first_table: Table, iter_later_tables: Callable[[], Iterable[Table]], names: list[ColumnName]
) -> Table:
    """Join tables that have the same columns, in any order, into a table that can be read once."""
    return Table(
        names,
        partial(_iter_concatenated_chunks, first_table, iter_later_tables, names),
        is_typed=False,
        is_repeatable=False,
        categorical=first_table.categorical,
        first_row=first_table.first_row,
        omits_zeros=first_table.omits_zeros,
        index_columns=first_table.index_columns,
        arrow_schema=first_table.arrow_schema,
    )


def _iter_concatenated_chunks(
    first_table: Table,
    iter_later_tables: Callable[[], Iterable[Table]],
    names: list[ColumnName],
    positions: Sequence[int],
) -> Iterator[Chunk]:
    for table in itertools.chain([first_table], iter_later_tables()):
        if table.names == names:
            yield from table.iter_chunks(positions)
            continue
        constants = {}
        if table.omits_zeros and first_table.omits_zeros:
            constants = {name: from_numpy(np.zeros(1)) for name in names if not table.has_column(name)}
        else:
            _require_same_columns(first_table, table)
        yield from _select_columns(table, constants, names, positions)


def _require_same_columns(first_table: Table, later_table: Table) -> None:
    first_name = first_table.display_name if first_table.path else "The first table of the iterable"
    later_name = later_table.display_name if later_table.path else "a later table"
    if not later_table.is_named:
        difference = f"{len(first_table.names)} columns, but {later_name} has {len(later_table.names)} unnamed columns"
    elif missing := [name for name in first_table.data_names if not later_table.has_column(name)]:
        difference = f"the column {missing[0]!r}, but {later_name} has no column {missing[0]!r}"
    elif extra := [name for name in later_table.data_names if not first_table.has_column(name)]:
        difference = f"no column {extra[0]!r}, but {later_name} has one"
    else:
        return
    raise InputError(
        f"{first_name} has {difference}; all partitions must have the same columns.", path=later_table.path
    )


def _select_columns(
    table: Table, constants: Mapping[ColumnName, pa.Array], names: list[ColumnName], positions: Sequence[int]
) -> Iterator[Chunk]:
    """Yield chunks of the columns `names`, each of which is in `table` or repeats its one value in `constants`."""
    repeated = {position: constants[names[position]] for position in positions if names[position] in constants}
    sources = {position: table.find_column(names[position]) for position in positions if position not in repeated}
    for chunk in table.iter_chunks(list(sources.values()) or [0]):
        zeros = from_numpy(np.zeros(chunk.row_count, np.int8))
        columns = {position: chunk.get_column(source) for position, source in sources.items()}
        columns |= {position: value.take(zeros) for position, value in repeated.items()}
        # A copy retains the parse options and the empty records of a text file's chunk.
        selected = copy.copy(chunk) if isinstance(chunk, ArrowChunk) else ArrowChunk({}, chunk.row_count)
        selected.columns = columns
        yield selected


def _open_each(openers: Iterable[Callable[[], Table]]) -> Iterator[Table]:
    return (open_partition() for open_partition in openers)


def _open_partition(
    path: Location, display_name: str, options: ReadOptions, constants: Mapping[ColumnName, pa.Array]
) -> Table:
    table = open_table(path, display_name, options)
    if not (constants := {name: value for name, value in constants.items() if not table.has_column(name)}):
        return table
    names = [*table.names, *constants]
    return replace(table, names=names, read=partial(_select_columns, table, constants, names))


def _parse_hive_columns(
    paths: list[Location], root_depth: int, options: ReadOptions
) -> list[dict[ColumnName, pa.Array]]:
    """Return the values that each file's ``name=value`` directories give, as arrays of length 1.

    A directory within the first `root_depth` parts, such as ``seed=1``, counts only if it continues the partitioning
    or pandas declared it.
    """
    if not any(is_hive_directory(part) for path in paths for part in path.parent.parts):
        return [{} for _ in paths]
    from bpformat.tables.parsing.cell_parser import CellParser

    declared_types = {}
    if paths[0].suffix == ".parquet" and paths[0].is_file():
        with translate_errors(paths[0].name, paths[0]):
            declared_types = read_declared_types(paths[0])
    if any(is_hive_directory(part) for path in paths for part in path.parent.parts[root_depth:]):
        while root_depth and is_hive_directory(paths[0].parts[root_depth - 1]):
            root_depth -= 1
    records: list[dict[str, str]] = [{} for _ in paths]
    for path, record in zip(paths, records, strict=True):
        for depth, part in enumerate(path.parent.parts):
            name, _, text = map(unquote, part.partition("="))
            if is_hive_directory(part) and (depth >= root_depth or name in declared_types):
                record[name] = text
    columns: dict[str, pa.Array] = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(records)):
        texts = [record.get(name, _HIVE_NULL) for record in records]
        columns[name] = cells = pa.array([None if text == _HIVE_NULL else text for text in texts], pa.string())
        if declared_types.get(name) not in ("unicode", "object"):
            parser = CellParser(name, options.parse_options, is_exact=True)
            parser.observe(cells)
            if text_format := parser.infer_format()[0]:
                columns[name] = parser.parse(cells, text_format)
    return [{name: columns[name].take([index]) for name in record} for index, record in enumerate(records)]


def _get_base_directory(path: Location) -> Location:
    """Return `path` if it is a directory, and otherwise its nearest existing ancestor."""
    if isinstance(path, RemotePath) and not path.is_dir():  # Listing an ancestor may be denied.
        return next(parent for parent in path.parents if path.is_file() or not _GLOB_WILDCARD.search(str(parent)))
    return next(directory for directory in (path, *path.parents) if directory.is_dir())


def _is_metadata(name: str) -> bool:
    return name.startswith((".", "_")) and not is_hive_directory(name)
