"""The common interface of files, DataFrames, arrays and streams of them."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from bpformat._utils.limits import MAX_COLUMNS
from bpformat._utils.storage import Location
from bpformat.errors import InputError
from bpformat.tables.chunks import Chunk, ConvertedChunk
from bpformat.typing import ColumnName

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_MAX_NAMES_IN_MESSAGE = 8


class Partition(NamedTuple):
    """A part of a table that can be sent to a Dask worker."""

    display_name: str
    source: "Callable[[], Table] | object"
    """A function that opens the table, or a delayed DataFrame."""


@dataclass(eq=False)
class Table:
    """Named columns that are read in chunks."""

    names: list[ColumnName]
    read: Callable[[Sequence[int]], Iterable[Chunk]]
    """Yields chunks that contain at least the columns at the given positions."""
    source_bytes: int | None = None
    display_name: str = "The table"
    """The subject of error messages."""
    path: Location | None = None
    row_count: int | None = None
    is_typed: bool = True
    """Whether each column has a single type, which the first chunk determines."""
    is_repeatable: bool = True
    """Whether the table can be read more than once."""
    categorical: Sequence[ColumnName] = ()
    """The columns that the user declared categorical, regardless of their type."""
    first_row: Sequence[str] = ()
    """The first row of a file that was inferred to have no header."""
    omits_zeros: bool = False
    """Whether an absent numbered column is all zeros, as in a LIBSVM file."""
    index: "pd.Index | None" = None
    """The row index of an in-memory pandas input."""
    index_columns: Sequence[ColumnName] = ()
    """The columns in which pandas saved a DataFrame's index. They can be given a role, but are not features."""
    partitions: Sequence[Partition] = ()
    """One partition for each file, if other processes can read the files."""
    source_paths: Sequence[Location] = ()
    arrow_schema: "pa.Schema | None" = None
    """The schema of an Arrow source, with its metadata and hidden columns. It is that of the first partition."""
    close: Callable[[], None] | None = None
    """Releases a stream that is already open."""

    def __post_init__(self) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"{self.display_name} has {len(self.names)} columns; the limit is {MAX_COLUMNS}.")
        self._is_consumed = False

    @cached_property
    def is_named(self) -> bool:
        return self.names != list(range(len(self.names)))

    @property
    def data_names(self) -> list[ColumnName]:
        """The names of the columns, without a saved pandas index."""
        return [name for name in self.names if name not in self.index_columns]

    def iter_chunks(self, positions: Sequence[int] | None = None) -> Iterator[Chunk]:
        """Iterate over the non-empty chunks, with at least the columns at `positions` (by default, all columns)."""
        if self._is_consumed:
            raise InputError(
                f"{self.display_name} can be read only once and is already consumed; reopen it from its source.",
                path=self.path,
            )
        self._is_consumed = not self.is_repeatable
        chunks = self.read(range(len(self.names)) if positions is None else positions)
        return (chunk for chunk in chunks if chunk.row_count)

    def mark_as_converted(self, check_column: Callable[[int], None]) -> "Table":
        """Return this table of Arrow chunks with `ConvertedChunk`s. `check_column` runs once per lossless column."""
        check_once = cache(check_column)
        return replace(
            self, read=lambda positions: (ConvertedChunk(check_once, chunk) for chunk in self.read(positions))
        )

    def has_column(self, name: ColumnName) -> bool:
        return self._get_position(str(name)) is not None

    def find_column(self, name: ColumnName, message_suffix: str = "") -> int:
        """Return the position of a column, or raise an `InputError` that ends with `message_suffix`.

        3 and '3' are the same name. 'a ' matches 'a', because names in files are stripped of whitespace. The
        composed and decomposed forms of an accented letter match.
        """
        key = str(name)
        if key in self._duplicate_names:
            raise InputError(
                f"{self.display_name} has more than one column named {name!r}; rename all but one.", path=self.path
            )
        if (position := self._get_position(key)) is not None:
            return position
        raise InputError(
            f"{self.display_name} has no column {name!r} ({self._suggest_columns(key)}){message_suffix}.",
            path=self.path,
        )

    def _get_position(self, key: str) -> int | None:
        for candidate in (key, key.strip()):
            if candidate in self._positions:
                return self._positions[candidate]
        return self._composed_positions.get(unicodedata.normalize("NFC", key.strip()))

    @cached_property
    def _composed_positions(self) -> dict[str, int]:
        return {unicodedata.normalize("NFC", name): position for name, position in self._positions.items()}

    def _suggest_columns(self, unknown_name: str) -> str:
        if not self.is_named:
            hint = f"its columns are unnamed, and are numbered 0 to {len(self.names) - 1}"
            return hint + ("; pass header=True if its first row contains names" if self.first_row else "")
        names_by_key = {name.strip().casefold(): name for name in self._positions}
        if closest := difflib.get_close_matches(unknown_name.strip().casefold(), names_by_key, 1, 0.7):
            return f"closest: {names_by_key[closest[0]]!r}"
        first_names = ", ".join(map(repr, self.names[:_MAX_NAMES_IN_MESSAGE]))
        return f"it has {first_names}" + (", ..." if len(self.names) > _MAX_NAMES_IN_MESSAGE else "")

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {str(name): position for position, name in enumerate(self.names)}

    @cached_property
    def _duplicate_names(self) -> set[str]:
        return {name for name, count in Counter(map(str, self.names)).items() if count > 1}
