"""Tables of numbers as text, the way that spreadsheets and scripts save them.

What can be read only one way is read. What can be read two ways gets a warning or a refusal, which names the option
that settles it.
"""

import array
import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from bwgmma.files.rows import Row, delimiter_of, last_line, rows_of
from bwgmma.model.rounding import widen
from bwgmma.progress import PIECE, blocks

LARGEST_FILE = 2**28
MOST_FILLED = 2**20  # Values up to which short empty rows may fill a table that has fewer bytes.
NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE | re.ASCII)
ONE_OR_TWO_NUMBERS = re.compile(r"\s*[+-]?\d+,\d+(e[+-]?\d+)?\s*", re.IGNORECASE)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
TRUTHS = {"true": 1.0, "false": 0.0}
MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none"}
INDEX_HEADINGS = {"index", "id", "unnamed: 0"}


@dataclass(frozen=True)
class TableOptions:
    """None leaves a question to the file."""

    delimiter: str | None = None
    decimal: str | None = None
    header_rows: int | None = None
    label_columns: int | None = None
    missing: float | None = None
    empty_rows: str | None = None  # "skip" or "keep"
    encoding: str = "utf-8-sig"


def read(path: Path, note: Callable[[str], object], options: TableOptions) -> np.ndarray:
    """A float64 matrix."""
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"it is past the limit of {LARGEST_FILE:,} bytes for CSV; use .npy")
    # Only the numbers matter, so a title in another encoding does no harm.
    with path.open(encoding=options.encoding, errors="replace") as file:
        sample = last_line(file)
        file.seek(0)
        delimiter = options.delimiter or delimiter_of(sample, options.decimal)
        has_truths = any(word in sample.lower() for word in TRUTHS)
        table = _Table(options, delimiter, max(size, MOST_FILLED), has_truths=has_truths)
        try:
            for row in rows_of(file, delimiter):
                table.add(row)
        except csv.Error as error:
            raise ValueError(str(error)) from None
    values = table.finish()
    for remark in table.remarks():
        note(f"{path}: {remark}")
    for doubt in table.doubts():
        note(f"warning: {path}: {doubt}")
    return values


class _Cells:
    """Turns cells into numbers, and keeps watch on their decimal marks."""

    def __init__(self, options: TableOptions, has_truths: bool) -> None:
        self._options, self._words = options, TRUTHS if has_truths else {}
        self._first_with: dict[str, tuple[int, str]] = {}
        self._may_group = {",", "."}  # Marks that so far stood only where one between thousands could.

    def is_number(self, cell: str) -> bool:
        return bool(NUMBER.fullmatch(cell)) or cell.lower() in self._words

    def values(self, cells: list[str], line: int, column: int) -> list[float]:
        text = "".join(cells)
        for mark in ",.":
            if mark in text and (mark in self._may_group or mark not in self._first_with):
                marked = [cell for cell in cells if mark in cell]
                self._first_with.setdefault(mark, (line, marked[0]))
                self._may_group -= set() if all(map(THOUSANDS.fullmatch, marked)) else {mark}
        if text.isascii() and "_" not in text:  # Otherwise `float` takes more than a table means by a number.
            try:
                return list(map(float, cells))
            except ValueError:
                pass
        return [self._value(cell, line, n) for n, cell in enumerate(cells, column + 1)]

    def _value(self, cell: str, line: int, column: int) -> float:
        if NUMBER.fullmatch(cell):
            return float(cell.replace(",", "."))
        if cell.lower() in self._words:
            return self._words[cell.lower()]
        if cell.lower() not in MISSING:
            raise ValueError(
                f"line {line}, column {column}: {cell!r} is not a number; --header-rows N and --label-columns N skip "
                "headings and labels, and --delimiter names the separator"
            )
        if self._options.missing is None:
            problem = f"{cell!r} stands for a missing value" if cell else "the cell is empty"
            raise ValueError(f"line {line}, column {column}: {problem}; --missing nan, or any number, fills it")
        return self._options.missing

    def check_marks(self, delimiter: str) -> None:
        if len(self._first_with) == 2:
            (line, cell), (other_line, other) = self._first_with[","], self._first_with["."]
            raise ValueError(f"line {line} has {cell!r} and line {other_line} has {other!r}: use one decimal mark")
        for mark, (line, cell) in self._first_with.items():
            if self._options.decimal not in (None, mark):
                raise ValueError(f"line {line} has {cell!r}, but --decimal is {self._options.decimal!r}")
            # A comma between semicolons, and a point anywhere else, is a decimal mark by custom.
            if not self._options.decimal and mark in self._may_group and (mark == ",") != (delimiter == ";"):
                raise ValueError(
                    f"line {line}: {cell!r} may be a fraction or thousands; --decimal {mark} reads it as a fraction, "
                    "and thousands must be saved without digit grouping"
                )


class _Table:
    """Takes the rows one by one: titles and headings, and then a rectangle of numbers."""

    def __init__(self, options: TableOptions, delimiter: str, most_values: int, *, has_truths: bool) -> None:
        self._options, self._delimiter, self._most_values = options, delimiter, most_values
        self._cells = _Cells(options, has_truths)
        self._titles = 0
        self._heading: Row | None = None
        self._gaps: list[int] = [0, 0]  # Empty rows since the last numbers: bare lines, and rows of empty cells.
        self._gap_line = self._doubtful_gap = 0
        self._restart()

    def _restart(self) -> None:
        self._values = array.array("d")
        self._first: Row | None = None
        self._margin = self._labels = self._width = self._height = 0
        self._counts = True  # Whether the first column goes 0, 1, 2 or 1, 2, 3.
        self._may_be_fractions = True
        self._has_fractions = False

    def add(self, row: Row) -> None:
        if not any(row.cells) and not row.more:
            self._gap_line = self._gap_line if any(self._gaps) else row.line
            self._gaps[len(row.cells) > 1 or '"' in row.text] += 1
        elif self._first is None and self._is_title(row):
            self._take_heading(row)
        else:
            if self._height == 1 and self._first and self._is_pandas_heading(self._first, row):
                self._take_heading(self._first)
                self._restart()
            self._take_numbers(row)

    def _is_title(self, row: Row) -> bool:
        if self._options.header_rows is not None:
            return self._titles < self._options.header_rows
        if all(cell.lower() in MISSING for cell in row.cells) and self._options.missing is not None:
            return False
        return not any(map(self._cells.is_number, row.cells))

    def _is_pandas_heading(self, first: Row, second: Row) -> bool:
        is_open = self._options.header_rows is None
        return is_open and not first.cells[0] and _counts_columns(first.cells[1:]) and any(second.cells[:1])

    def _take_heading(self, row: Row) -> None:
        self._titles, self._heading, self._gaps = self._titles + 1, row, [0, 0]

    def _take_numbers(self, row: Row) -> None:
        if self._first is None:
            self._first = row
            self._find_columns(row)
        start, skipped = len(self._values), self._margin + self._labels
        if row.more and len(row.cells) <= skipped:
            raise ValueError(f"line {row.line} is long, and its numbers start too far from the left")
        if any(row.cells[: self._margin]):
            self._cells.values([""], self._first.line, 0)  # So the first row began with a missing value.
        column, empty = skipped, 0
        for cells in itertools.chain([row.cells[skipped:]], row.more or ()):
            held = len(cells) if self._options.missing is not None else len(_trimmed(cells))
            if held:
                self._values.extend(self._cells.values([""] * min(empty, 1) + cells[:held], row.line, column))
            column, empty = column + held, (0 if held else empty) + len(cells) - held
        width = len(self._values) - start
        self._width = self._width if self._height else width
        if width != self._width:
            short, held = (row, width) if width < self._width else (self._first, self._width)
            if len(short.cells) > skipped + held:
                self._cells.values([""], short.line, skipped + held)
            raise ValueError(
                f"line {row.line} has {width} values, but line {self._first.line} has {self._width}; "
                "--delimiter and --decimal name the marks, and --header-rows N skips a title"
            )
        if any(self._gaps):
            self._close_gap(start, is_inside=self._height > 0)
        self._watch(row, self._first)
        self._height += 1

    def _find_columns(self, row: Row) -> None:
        """pandas and R leave the heading of their row labels empty, or out."""
        if self._options.missing is None:
            self._margin = next((n for n, cell in enumerate(row.cells) if cell), 0)
        if self._options.label_columns is not None:
            self._margin, self._labels = 0 if self._options.label_columns else self._margin, self._options.label_columns
        elif heading := self._heading:
            names, cells = heading.cells[self._margin :], row.cells[self._margin :]
            is_as_wide = len(names) == len(cells) > 1 or bool(row.more and heading.more and names and cells)
            is_empty = is_as_wide and not names[0] and all(_trimmed(names)[1:]) and bool(cells[0]) and any(names)
            is_left_out = heading.text[:1] == row.text[:1] == '"' and row.text.count('"') == 2 and "," not in cells[0]
            self._labels = int(is_empty or (is_left_out and len(names) + 1 == len(cells)))

    def _close_gap(self, place: int, *, is_inside: bool) -> None:
        """A bare line is a missing value only within a single column."""
        count = self._gaps[1] + self._gaps[0] * (is_inside and self._width == 1)
        is_under_title = not self._height and 0 < len(self._names) < self._width
        self._gaps = [0, 0]
        if self._options.empty_rows == "keep":
            if count and len(self._values) + count * self._width > self._most_values:
                raise ValueError(
                    f"line {self._gap_line}: the empty rows stand for more values than the file has bytes; "
                    "write out their cells, or use --empty-rows skip"
                )
            missing = math.nan if self._options.missing is None else self._options.missing
            self._values[place:place] = array.array("d", [missing]) * (count * self._width)
        elif count and self._options.empty_rows is None and not is_under_title:
            self._doubtful_gap = self._doubtful_gap or self._gap_line

    def _watch(self, row: Row, first: Row) -> None:
        if self._counts:
            origin = first.cells[self._margin]
            self._counts = origin in ("0", "1") and row.cells[self._margin] == str(int(origin) + self._height)
        self._may_be_fractions = self._may_be_fractions and bool(ONE_OR_TWO_NUMBERS.fullmatch(row.text))
        self._has_fractions = self._has_fractions or "." in row.text

    @property
    def _names(self) -> list[str]:
        """The headings from the margin on, if there are any and their row is not too long to hold."""
        return _trimmed(self._heading.cells[self._margin :]) if self._heading and not self._heading.more else []

    def finish(self) -> np.ndarray:
        if self._first is None or not self._width:
            raise ValueError("it holds no numbers; --delimiter names the mark between cells, if that is the cause")
        self._close_gap(len(self._values), is_inside=False)
        self._cells.check_marks(self._delimiter)
        options, names, columns = self._options, self._names, self._labels + self._width
        label = self._first.cells[self._margin]
        if self._labels and options.label_columns is None and not self._counts and NUMBER.fullmatch(label):
            raise ValueError(
                "the first column has no heading, so it looks like row labels; "
                "--label-columns 1 skips it, and --label-columns 0 reads it"
            )
        if len(names) > columns > 1 and self._delimiter != " " and options.header_rows is None:
            raise ValueError(f"the column {names[columns]!r} has a heading but no values; --missing nan fills it")
        if self._starts_with_column_numbers() and self._width > 2 and self._has_fractions and not self._heading:
            raise ValueError(self._about_column_numbers("looks like", "--header-rows 0 reads it"))
        return np.frombuffer(self._values).reshape(-1, self._width)

    def _starts_with_column_numbers(self) -> bool:
        assert self._first is not None
        is_open = self._options.header_rows is None and len(self._names) < self._width
        return is_open and self._height > 1 and _counts_columns(self._first.cells[self._margin + self._labels :])

    def _about_column_numbers(self, verb: str, other: str) -> str:
        assert self._first is not None
        return f"line {self._first.line} {verb} column numbers; --header-rows {self._titles + 1} skips it, and {other}"

    def remarks(self) -> Iterator[str]:
        assert self._first is not None
        if self._titles and self._options.header_rows is None:
            yield f"the numbers start at line {self._first.line}; the text above was skipped"
        if self._labels and self._options.label_columns is None:
            yield "the first column has no heading, and was skipped as row labels (--label-columns 0 reads it)"

    def doubts(self) -> Iterator[str]:
        options, names, heading = self._options, self._names, self._heading
        if self._starts_with_column_numbers():
            yield self._about_column_numbers("was read as data, but may be", f"--header-rows {self._titles} agrees")
        is_index = (self._counts and (self._height > 1 or bool(names))) or "".join(names[:1]).lower() in INDEX_HEADINGS
        if is_index and self._width > 1 and not self._labels and options.label_columns is None:
            yield (
                "the first column was read as data, but may be row labels; "
                "--label-columns 1 skips it, and --label-columns 0 agrees"
            )
        if (
            self._may_be_fractions
            and self._width == 2
            and len(names) < 2
            and not (options.delimiter or options.decimal)
        ):
            yield (
                "it was read as two columns, but may be one with decimal commas; "
                "--decimal , reads it that way, and --delimiter , agrees"
            )
        if self._doubtful_gap:
            yield (
                f"the empty row at line {self._doubtful_gap} was skipped, but may hold missing values; "
                "--empty-rows keep reads such rows as NaN, and --empty-rows skip agrees"
            )
        if heading and options.header_rows is None:
            if all(cell.lower() in MISSING for cell in heading.cells):
                yield f"line {heading.line} was skipped, but may hold missing values; --missing nan reads it"
            elif self._width == 1 < self._titles and re.search(r"[#\d]", heading.text):
                yield f"line {heading.line} was skipped, but may be a bad value; --header-rows {self._titles} agrees"
            elif any(heading.cells[: self._margin]) and len(names) == self._width:
                yield "a column with a heading but no values was skipped; --missing nan reads it"


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _counts_columns(cells: list[str]) -> bool:
    return bool(cells) and all(cell == str(n) for n, cell in enumerate(_trimmed(cells)))


def write(file: IO[bytes], values: np.ndarray, delimiter: str) -> None:
    """Every number has a point or an exponent, so none can be taken for a label or for half of a fraction."""
    table = np.atleast_2d(values)
    for rows, columns in blocks(table.shape, PIECE):
        end = "\n" if columns.stop == table.shape[1] else delimiter
        file.write(
            "".join(delimiter.join(map(repr, row)) + end for row in widen(table[rows, columns]).tolist()).encode()
        )
