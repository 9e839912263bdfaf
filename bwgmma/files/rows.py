"""The rows of a text table. `csv` splits them; a long one comes in pieces, so that memory does not grow with it."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

PIECE = 1 << 16  # Characters.
QUOTED = re.compile(r'"[^"]*"')
CONTENT = re.compile(r'[^\s,;"]')
CommentTest = Callable[[int, str], bool]  # Of a line's number and its text.


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]
    more: Iterator[list[str]] | None  # The cells after the first piece. They can be read until the next row is.


class _Lines:
    """What `csv.reader` reads: the lines without comments, cut at a delimiter where they are long."""

    def __init__(self, file: IO[str], delimiter: str, is_comment: CommentTest) -> None:
        self._file, self._delimiter, self._is_comment, self._rest = file, delimiter, is_comment, ""
        self.number, self.text, self.goes_on, self.in_row = 0, "", False, False
        self.awaits_cells = False  # Of a piece. The reader asks for more instead if it takes the cut to be in quotes.

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self.awaits_cells:
            raise ValueError(f"line {self.number} is long, and has a quote without its partner")
        text = self._read()
        while not self.in_row and self._is_comment(self.number, text):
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


def delimiter_of(file: IO[str], decimal: str | None, comments: str) -> str:
    """The one in the last line that holds anything, since titles come first."""
    lines, line = _Lines(file, "", lambda _, text: text.lstrip(' \t"').startswith(tuple(comments))), ""
    for text in lines:
        line = text.strip() if CONTENT.search(text) else line
        while lines.goes_on:
            next(lines)
        lines.in_row = False
    file.seek(0)
    bare = QUOTED.sub("", line)
    has_bare_fractions = decimal == "," and line.count(",") == bare.count(",")
    marks = ";\t " if has_bare_fractions else ";\t, "
    return next((mark for mark in marks if mark in bare), ";" if decimal == "," else ",")


def rows_of(file: IO[str], delimiter: str, is_comment: CommentTest) -> Iterator[Row]:
    lines = _Lines(file, delimiter, is_comment)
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
