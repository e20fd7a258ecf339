"""Splitting of delimited text in Python, for the first rows and for irregular blocks. Quoting is as in Arrow."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bpformat.tables.io.text import count_lines

LINE_ENDING = re.compile(r"\r\n?|\n")

_QUOTED_TEXT = r'(?:[^"]++|"")*+'


class Record(NamedTuple):
    line_index: int
    """The zero-based index of the record's first line in its block."""
    end: int
    """The offset of the next record."""
    cells: list[str]
    is_unclosed: bool


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: bool

    def normalize_spaces(self, block: str) -> str:
        """If the separator is a space, reduce each run of unquoted whitespace to one space, and strip the lines."""
        if self.separator != " ":
            return block
        spans = re.split(rf'((?<!\S)"{_QUOTED_TEXT}")', block) if self.quoting and '"' in block else [block]
        for index in range(0, len(spans), 2):
            span = re.sub(r"[ \t]{2,}|\t", " ", spans[index])
            spans[index] = span.replace(" \n", "\n").replace("\n ", "\n").replace(" \r", "\r").replace("\r ", "\r")
        return "".join(spans).strip(" ")

    def iter_records(self, block: str) -> Iterator[Record]:
        """Split a normalized block. Unlike the csv module, this has no process-wide limit on the size of a cell."""
        separator = re.escape(self.separator)
        cell = rf'(?: *"{_QUOTED_TEXT}"?)?[^{separator}\r\n]*+'
        line = rf'[^"\r\n]*+(?!")|{cell}(?:{separator}{cell})*+' if self.quoting else r"[^\r\n]*+"
        cell_groups = re.compile(rf'(?: *(")({_QUOTED_TEXT})("?))?([^{separator}]*+){separator}?')
        line_index = 0
        for match in re.finditer(rf"(?!\Z)({line})(?:\r\n?|\n|\Z)", block):
            text = match[1]
            if self.quoting and '"' in text:
                groups = cell_groups.findall(text + self.separator)[:-1]
                cells = [quoted.replace('""', '"') + unquoted for _, quoted, _, unquoted in groups]
                opening_quote, _, closing_quote, _ = groups[-1]
                yield Record(line_index, match.end(), cells, opening_quote != closing_quote)
                line_index += count_lines(text)
            else:
                yield Record(line_index, match.end(), text.split(self.separator), False)
            line_index += 1
