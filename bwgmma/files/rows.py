"""The rows of a text table. `csv` splits them; a long one comes in pieces, so that memory does not grow with it."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, NamedTuple

PIECE = 1 << 16  # Characters.
# A spreadsheet's #N/A and #DIV/0! are cells.
COMMENT = re.compile(r'\s*"?(%|#(?!N/A|[A-Z/0]+[!?]))')
QUOTED = re.compile(r'"[^"]*"')
CONTENT = re.compile(r'[^\s,;"]')


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]
    more: Iterator[list[str]] | None  # The cells after the first piece. They can be read until the next row is.


class _Lines:
    """What `csv.reader` reads: the lines without comments, cut at a delimiter where they are long."""

    def __init__(self, file: IO[str], delimiter: str) -> None:
        self._file, self._delimiter, self._rest = file, delimiter, ""
        self.number, self.text, self.goes_on, self.in_row = 0, "", False, False
        self.awaits_cells = False  # Of a piece. The reader asks for more instead if it takes the cut to be in quotes.

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self.awaits_cells:
            raise ValueError(f"line {self.number} is long, and has a quote without its partner")
        text = self._read()
        while not self.in_row and COMMENT.match(text):
            while self.goes_on:
                self._read()
            text = self._read()
        if self.goes_on and self._delimiter:
            bare = QUOTED.sub(lambda cell: "x" * len(cell[0]), text).partition('"')[0]
            if (cut := bare.rfind(self._delimiter)) < 0:
                raise ValueError(f"line {self.number} has a cell of over {PIECE:,} characters; see --delimiter")
            text, self._rest, self.awaits_cells = text[:cut], text[cut + 1 :], True
        self.text, self.in_row = text, True
        return text.strip() if self._delimiter == " " else text

    def _read(self) -> str:
        piece = self._file.readline(PIECE)
        if not piece and not self.goes_on:
            raise StopIteration
        if "\0" in piece:
            raise ValueError("it is not UTF-8 text; save it as that, or give its --encoding, such as utf-16")
        self.number += not self.goes_on
        self.goes_on = len(piece) == PIECE and not piece.endswith("\n")
        text, self._rest = self._rest + piece.replace("\N{MINUS SIGN}", "-"), ""
        return text


def last_line(file: IO[str]) -> str:
    """The start of the last line that holds anything."""
    lines, found = _Lines(file, ""), ""
    for text in lines:
        found = text if CONTENT.search(text) else found
        while lines.goes_on:
            next(lines)
        lines.in_row = False
    return found.strip()


def delimiter_of(line: str, decimal: str | None) -> str:
    bare = QUOTED.sub("", line)
    has_bare_fractions = decimal == "," and line.count(",") == bare.count(",")
    marks = ";\t " if has_bare_fractions else ";\t, "
    return next((mark for mark in marks if mark in bare), ";" if decimal == "," else ",")


def rows_of(file: IO[str], delimiter: str) -> Iterator[Row]:
    lines = _Lines(file, delimiter)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def tidied(cells: list[str], is_piece: bool) -> list[str]:
        """An empty line has no cell, but an empty piece lies beside a delimiter."""
        lines.awaits_cells = False
        return list(map(str.strip, cells)) or [""] * (is_piece and delimiter != " ")

    def rest() -> Iterator[list[str]]:
        while lines.goes_on:
            yield tidied(next(reader), True)

    try:
        for cells in reader:
            more = rest() if lines.goes_on else None
            yield Row(lines.number, lines.text, tidied(cells, lines.goes_on), more)
            deque(more or (), maxlen=0)
            lines.in_row = False
    except csv.Error as error:
        raise ValueError(f"line {lines.number}: {error}") from None
