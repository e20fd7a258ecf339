"""`read_table`, and the previews of its result."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import IO, TYPE_CHECKING, Literal, cast

import numpy as np

from bpformat._utils.storage import resolve_urls
from bpformat._utils.validation import to_list, validate_choice, validate_integer
from bpformat.errors import InputError
from bpformat.tables.inference.columns import read_columns_at
from bpformat.tables.io.dispatch import open_file_object
from bpformat.tables.io.partitions import open_files
from bpformat.tables.parsing.options import ParseOptions, ReadOptions
from bpformat.tables.table import Table
from bpformat.typing import TABLE_FORMATS, ColumnName, ColumnNames, StorageOptions, StrPath, TableFormat

if TYPE_CHECKING:
    import pandas as pd

_MAX_REPR_COLUMNS = 50


class FileTable(Table):
    """The result of `read_table`."""

    def to_pandas(self, rows: int | None = None) -> "pd.DataFrame":
        """Read the table into a DataFrame, with the types that its columns have as features.

        Parameters
        ----------
        rows : int, optional
            The number of leading rows to return. Only the chunks that contain them determine the types.

        Returns
        -------
        pandas.DataFrame
            One column for each of ``names``.

        Examples
        --------
        >>> import io
        >>> import bpformat as bp
        >>> bp.read_table(io.StringIO("item;price\\ntea;3,5\\nmilk;1,25\\n")).to_pandas(1)
          item  price
        0  tea    3.5
        """
        import pandas as pd

        table = self if rows is None else self._read_leading_chunks(validate_integer("rows", rows, 1))
        column_fields, columns = read_columns_at(table, range(len(self.names)))
        series = [field.to_pandas(column[:rows]) for field, column in zip(column_fields, columns, strict=True)]
        return pd.concat(series, axis=1).set_axis(self.names, axis=1)

    def __repr__(self) -> str:
        names = self.names[:_MAX_REPR_COLUMNS]
        row_count = "" if self.row_count is None else f"{self.row_count:,} rows, "
        lines = [f"<{self.display_name}: {row_count}{len(self.names):,} columns>"]
        width = max((len(str(name)) for name in names), default=0)
        for name, type_name in zip(names, self._describe_types(len(names)), strict=True):
            lines.append(f"  {name!s:{width}}  {type_name}{' (index)' * (name in self.index_columns)}".rstrip())
        return "\n".join(lines + ["  ..."] * (len(self.names) > len(names)))

    def _describe_types(self, column_count: int) -> list[str]:
        """Return the type of each leading column in the first chunk, or the error that prevents its inference."""
        if not self.is_repeatable:  # Reading would consume the table.
            return [""] * column_count
        table, descriptions = None, []
        for position in range(column_count):
            try:
                table = table or self._read_leading_chunks(1)
                (field,), _ = read_columns_at(table, [position])
                is_categorical = field.is_categorical or field.name in self.categorical
                descriptions.append(field.type + " (categorical)" * is_categorical)
            except (InputError, OSError) as error:
                descriptions.append(f"error: {error}")
        return descriptions

    def _read_leading_chunks(self, min_row_count: int) -> Table:
        chunks, row_count = [], 0
        for chunk in self.iter_chunks():
            chunks.append(chunk)
            if (row_count := row_count + chunk.row_count) >= min_row_count:
                break
        return replace(self, read=lambda _: chunks, row_count=row_count, is_repeatable=True)


def read_table(
    path: StrPath | Sequence[StrPath] | IO[bytes] | IO[str],
    *,
    format: TableFormat | None = None,
    header: bool | int | None = None,
    names: Sequence[ColumnName] | None = None,
    sep: str | None = None,
    quoting: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    na: str | Sequence[str] | None = None,
    date_format: str | None = None,
    categorical: ColumnNames | None = None,
    sheet: str | int | None = None,
    key: str | Sequence[str] | None = None,
    storage_options: StorageOptions | None = None,
) -> FileTable:
    """Open a table file with explicit reading options.

    Every function that accepts a table also accepts a path, so this function is needed only to override what is
    inferred. The formats are delimited text and JSON Lines (optionally compressed), Parquet, Arrow (Feather),
    spreadsheets, ARFF, LIBSVM, npy, npz and HDF5. Spreadsheets, ARFF, LIBSVM and npz files are loaded into memory; the
    others are read on demand.

    Parameters
    ----------
    path : str, path-like, sequence of these, or file object
        A file, a directory or a glob, several of these to read as one table, or ``"-"`` for standard input.
    format : {"csv", "jsonl", "parquet", "arrow", "excel", "arff", "libsvm", "npy", "npz", "hdf5"}, optional
        The file format. By default, a known suffix determines it, and otherwise the contents do.
    header : bool or int, optional
        Whether the first row contains the column names, or the zero-based index of the row that does; the rows above
        that one are skipped. By default, this is inferred from the cells.
    names : sequence of str or int, optional
        One name per column, replacing the names in the file.
    sep : str, optional
        The cell separator, as one ASCII character. ``" "`` matches any sequence of spaces. By default, it is inferred.
    quoting : bool, optional
        Whether ``"`` encloses a cell of delimited text. If False, it is an ordinary character. By default, it does,
        but a quoted cell that appears to contain entire records is an error.
    decimal : {".", ","}, optional
        The decimal separator, for a file in which a number such as ``1,234`` is ambiguous.
    encoding : str, optional
        The encoding of a text file. The default is UTF-8.
    na : str or sequence of str, optional
        Additional cell values that denote a missing value.
    date_format : str, optional
        A `strptime` format, for a file in which a date such as ``01/02/2024`` is ambiguous or has an unusual format.
    categorical : str, int or sequence of these, optional
        The columns to treat as categorical, even if they are numeric or have many distinct values.
    sheet : str or int, optional
        The name or zero-based index of a workbook's sheet. The default is the only visible sheet that has a table.
    key : str or sequence of str, optional
        The array to read from an HDF5 or npz file, or several arrays to concatenate column-wise.
    storage_options : dict, optional
        The fsspec options of a URL, such as its credentials.

    Returns
    -------
    FileTable
        A table to pass to any function that accepts one. Its ``names`` attribute lists the columns, its ``repr`` shows
        their types in the first rows, and ``to_pandas(rows=None)`` returns its values. A table from standard input or a
        pipe can be read only once.

    Raises
    ------
    InputError
        If an option is invalid, or the file is empty, malformed or in an unsupported format. An error in a later row is
        raised when that row is read.
    OSError
        If the file cannot be opened.

    Examples
    --------
    >>> import bpformat as bp
    >>> from pathlib import Path
    >>> _ = Path("visits.csv").write_text("17;01/02/2024;3,5\\n18;03/02/2024;1,25\\n")
    >>> table = bp.read_table("visits.csv", names=["visit", "day", "hours"], date_format="%d/%m/%Y")
    >>> table.names
    ['visit', 'day', 'hours']
    """
    path = resolve_urls(path, storage_options)
    if decimal is not None:
        validate_choice("decimal", decimal, (".", ","))
    if format is not None:
        validate_choice("format", format, TABLE_FORMATS)
    if header is not None and not isinstance(header, bool):
        if not isinstance(header, int | np.integer) or header < 0:
            raise InputError(f"header must be True, False or a row index >= 0, got {header!r}.")
        header = int(header)
    parse_options = ParseOptions(decimal, tuple(str(marker).strip() for marker in to_list(na)), date_format)
    options = ReadOptions(header, to_list(names), sep, encoding, parse_options, sheet, to_list(key), quoting, format)
    if isinstance(path, str | os.PathLike):
        table = open_files([path], options)
    elif hasattr(path, "read"):
        table = open_file_object(cast("IO[bytes] | IO[str]", path), options)
    elif (paths := to_list(path)) and all(isinstance(item, str | os.PathLike) for item in paths):
        table = open_files(paths, options)
    else:
        raise InputError(f"path must be a path, a non-empty list of paths or a file object, got {path!r:.40}.")
    table.categorical = to_list(categorical)
    return FileTable(**{field.name: getattr(table, field.name) for field in fields(table)})
