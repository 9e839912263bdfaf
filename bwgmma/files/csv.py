"""Tables of numbers as text, the way that spreadsheets and scripts save them.

What can be read only one way is read. What can be read two ways is refused, with the option that settles it.
"""

import array
import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from bwgmma.files.rows import Row, delimiter_of, rows_of
from bwgmma.model.rounding import widen
from bwgmma.progress import PIECE, blocks

MAX_FILE_BYTES = 2**28
MAX_FILLED = 2**20  # Values up to which short empty rows may fill a table that has fewer bytes.
WIDE = 1000  # Rows of so many cells count as equally wide, since only the start of a long one is looked at.
NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf(inity)?|nan)|true|false", re.I | re.ASCII)
LIKE_A_VALUE = re.compile(r"^([^\w\n]*\d|err:)", re.I | re.MULTILINE)  # Such as $1.50 or 1 234.
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
FRACTION = r"[+-]?\d+,\d+(e[+-]?\d+)?"
FRACTIONS = re.compile(rf"\s*{FRACTION}(,{FRACTION})*\s*", re.I)
ODD_INTEGER = re.compile(r",0\d|-0,|e", re.I)
ERROR = re.compile(r"#[^\s,;]+")
TRUTHS = {"true": "1", "false": "0"}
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
    comments: str | None = None  # The marks that start one.
    encoding: str = "utf-8-sig"


def read(path: Path, note: Callable[[str], object], options: TableOptions) -> np.ndarray:
    """A float64 matrix."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"it is past the limit of {MAX_FILE_BYTES:,} bytes for CSV; use .npy")
    # Only the numbers matter, so a title in another encoding does no harm.
    with path.open(encoding=options.encoding, errors="replace") as file:
        delimiter = options.delimiter or delimiter_of(
            file, options.decimal, "#%" if options.comments is None else options.comments
        )
        table = _Table(options, delimiter, max(size, MAX_FILLED))
        for row in rows_of(file, delimiter, table.is_comment):
            table.add(row)
    return table.finish(lambda text: note(f"{path}: {text}"))


def _is_missing(cell: str) -> bool:
    """A spreadsheet writes its errors in its user's language: #N/A, #NV, #DIV/0!."""
    return cell.lower() in MISSING or bool(ERROR.fullmatch(cell) and cell.isupper())


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _counts_columns(cells: list[str]) -> bool:
    return any(cells) and all(cell == str(n) for n, cell in enumerate(_trimmed(cells)))


def _heading_or_data(line: int, above: int, kind: str = "a heading") -> str:
    return f"line {line} may be {kind} or data; --header-rows {above + 1} skips it, and --header-rows {above} reads it"


class _Table:
    """Takes the rows one by one: titles and headings, and then a rectangle of numbers."""

    def __init__(self, options: TableOptions, delimiter: str, max_values: int) -> None:
        self._options, self._delimiter, self._max_values = options, delimiter, max_values
        self._values = array.array("d")
        self._heading: Row | None = None  # The last row above the numbers.
        self._first: Row | None = None
        self._titles = self._margin = self._labels = self._width = self._height = 0
        self._gap_line = self._bare_lines = self._empty_rows = 0  # Since the last row that held something.
        self._skipped: dict[int, str] = {}  # For each width, why a line that was skipped would then be data.
        self._first_with: dict[str, tuple[int, str]] = {}  # Each decimal mark.
        self._may_group = {",", "."}  # Marks that so far stood only where one between thousands could.
        self._counts_rows = self._may_be_fractions = True
        self._has_odd_integer = False

    def is_comment(self, line: int, text: str) -> bool:
        text = text.lstrip().removeprefix('"')
        if self._options.comments is not None or text[:1] not in ("#", "%"):
            return text.startswith(tuple(self._options.comments or ""))
        first, *others = (cell.strip().strip('"') for cell in text.split(self._delimiter.strip(" ") or None))
        if _is_missing(first):
            return False
        is_one_word = len(first) > 1 and " " not in first and all(map(_is_missing, others))
        has_values = any(x and (NUMBER.fullmatch(x) or _is_missing(x)) for x in others)
        if is_one_word or (has_values and (len(first) > 1 or self._delimiter != " ")):
            advice = f"--comments '{text[0]}' skips it, and --comments none reads it"
            for cells in (others, _trimmed(others)):
                self._skipped.setdefault(min(1 + len(cells), WIDE), f"line {line} may be a comment or data; {advice}")
        return True

    def add(self, row: Row) -> None:
        if not any(row.cells) and not row.more:
            self._gap_line = self._gap_line or row.line
            self._empty_rows += (has_cells := len(row.cells) > 1 or '"' in row.text)
            self._bare_lines += not has_cells
        elif self._first is None and self._is_title(row):
            self._titles, self._heading = self._titles + 1, row
            self._gap_line = self._bare_lines = self._empty_rows = 0
        else:
            self._take_numbers(row)

    def _is_title(self, row: Row) -> bool:
        if self._options.header_rows is not None:
            return self._titles < self._options.header_rows
        if not row.cells[0] and _counts_columns(row.cells[1:]) and len(self._names) < 2:  # As pandas heads them.
            return True
        if any(map(NUMBER.fullmatch, row.cells)) or all(map(_is_missing, row.cells)):
            return False
        cells = _trimmed(row.cells)
        is_dashes = not re.search(r"\w", "".join(cells[1:] or cells))
        is_bad_value = self._titles and len(row.cells) == 1 and re.search(r"\d", row.text)
        is_label = not any(cells[self._options.label_columns or 0 :])
        if (
            is_dashes
            or is_bad_value
            or is_label
            or any(x and (_is_missing(x) or LIKE_A_VALUE.search(x)) for x in cells)
        ):
            width = len(row.cells if is_label else cells)
            self._skipped.setdefault(min(width, WIDE), _heading_or_data(row.line, self._titles))
        return True

    @property
    def _names(self) -> list[str]:
        """The headings from the margin on, if there are any and their row is not too long to hold."""
        return _trimmed(self._heading.cells[self._margin :]) if self._heading and not self._heading.more else []

    def _take_numbers(self, row: Row) -> None:
        first = self._first = self._first or self._find_columns(row)
        start, skipped = len(self._values), self._margin + self._labels
        if row.more and len(row.cells) <= skipped:
            raise ValueError(f"line {row.line} is long, and its numbers start too far from the left")
        if any(row.cells[: self._margin]):
            self._number("", first.line, 1)  # So the first row began with a missing value.
        column, empty = skipped, 0
        for cells in itertools.chain([row.cells[skipped:]], row.more or ()):
            held = len(cells) if self._options.missing is not None else len(_trimmed(cells))
            if held:
                self._values.extend(self._numbers([""] * min(empty, 1) + cells[:held], row.line, column))
            column, empty = column + held, (0 if held else empty) + len(cells) - held
        width = len(self._values) - start
        self._width = self._width if self._height else width
        if width != self._width:
            raise ValueError(
                f"line {row.line} has {width} values, but line {first.line} has {self._width}; "
                "--delimiter and --decimal name the marks, --header-rows N skips a title, and --missing fills cells"
            )
        if self._gap_line:
            # A bare line can be a missing value only in a single column. Under a title, an empty row is just space.
            is_under_title = not self._height and 0 < len(self._names) < self._width
            is_in_column = self._width == 1 and bool(self._height or self._heading)
            self._fill_gap(start, 0 if is_under_title else self._empty_rows + self._bare_lines * is_in_column)
        if self._counts_rows:
            origin = first.cells[self._margin]
            self._counts_rows = origin in ("0", "1") and row.cells[self._margin] == str(int(origin) + self._height)
        self._may_be_fractions = self._may_be_fractions and bool(FRACTIONS.fullmatch(row.text))
        self._has_odd_integer |= self._may_be_fractions and bool(ODD_INTEGER.search(row.text))
        self._height += 1

    def _find_columns(self, row: Row) -> Row:
        """pandas and R leave the heading of their row labels empty, or out."""
        if self._options.missing is None and not self._options.label_columns:
            self._margin = next((n for n, cell in enumerate(row.cells) if cell), 0)
        if self._options.label_columns is not None:
            self._labels = self._options.label_columns
        elif heading := self._heading:
            names, cells = heading.cells[self._margin :], row.cells[self._margin :]
            is_as_wide = len(names) == len(cells) > 1 or bool(row.more and heading.more and names and cells)
            is_empty = is_as_wide and not names[0] and all(_trimmed(names)[1:]) and bool(cells[0]) and any(names)
            is_left_out = heading.text[:1] == row.text[:1] == '"' and row.text.count('"') == 2 and "," not in cells[0]
            self._labels = int(is_empty or (is_left_out and len(names) + 1 == len(cells)))
        return row

    def _numbers(self, cells: list[str], line: int, column: int) -> list[float]:
        text = "".join(cells)
        for mark in ",.":
            if mark in text and (mark in self._may_group or mark not in self._first_with):
                marked = [cell for cell in cells if mark in cell]
                self._first_with.setdefault(mark, (line, marked[0]))
                self._may_group -= set() if all(map(THOUSANDS.fullmatch, marked)) else {mark}
        if text.isascii() and "_" not in text:  # Otherwise `float` takes more than a table means by a number.
            with contextlib.suppress(ValueError):
                return list(map(float, cells))
        return [self._number(cell, line, n) for n, cell in enumerate(cells, column + 1)]

    def _number(self, cell: str, line: int, column: int) -> float:
        if NUMBER.fullmatch(cell):
            return float(TRUTHS.get(cell.lower(), cell).replace(",", "."))
        if not _is_missing(cell):
            raise ValueError(
                f"line {line}, column {column}: {cell!r} is not a number; --header-rows N and --label-columns N skip "
                "headings and labels, and --delimiter names the separator"
            )
        if self._options.missing is None:
            problem = f"{cell!r} stands for a missing value" if cell else "the cell is empty"
            advice = ", and --comments '#' skips such lines" * (column == 1 and cell[:1] == "#")
            raise ValueError(f"line {line}, column {column}: {problem}; --missing nan, or any number, fills it{advice}")
        return self._options.missing

    def _fill_gap(self, place: int, rows: int) -> None:
        if rows and self._options.empty_rows is None:
            raise ValueError(
                f"the empty row at line {self._gap_line} may hold missing values; "
                "--empty-rows keep reads such rows as NaN, and --empty-rows skip leaves them out"
            )
        if rows and self._options.empty_rows == "keep":
            if len(self._values) + rows * self._width > self._max_values:
                raise ValueError(f"line {self._gap_line}: the empty rows stand for more values than the file has bytes")
            missing = math.nan if self._options.missing is None else self._options.missing
            self._values[place:place] = array.array("d", [missing]) * (rows * self._width)
        self._gap_line = self._bare_lines = self._empty_rows = 0

    def finish(self, note: Callable[[str], object]) -> np.ndarray:
        if self._first is None or not self._width:
            raise ValueError("it holds no numbers; --delimiter names the mark between cells, if that is the cause")
        self._fill_gap(len(self._values), self._empty_rows)
        if doubt := next(itertools.chain(self._doubts_of_marks(), self._doubts_of_layout(self._first)), None):
            raise ValueError(doubt)
        if self._titles:
            note(f"the numbers start at line {self._first.line}; what stands above was skipped")
        if self._labels and self._options.label_columns is None:
            note("the first column has no heading, and was skipped as row labels (--label-columns 0 reads it)")
        return np.frombuffer(self._values).reshape(-1, self._width)

    def _doubts_of_marks(self) -> Iterator[str]:
        decimal = self._options.decimal
        if len(self._first_with) == 2:
            (line, cell), (other_line, other) = self._first_with.values()
            yield f"line {line} has {cell!r} and line {other_line} has {other!r}: use one decimal mark"
        for mark, (line, cell) in self._first_with.items():
            if decimal not in (None, mark):
                yield f"line {line} has {cell!r}, but --decimal is {decimal!r}"
            # A comma between semicolons, and a point anywhere else, is a decimal mark by custom.
            if not decimal and mark in self._may_group and (mark == ",") != (self._delimiter == ";"):
                yield (
                    f"line {line}: {cell!r} may be a fraction or thousands; --decimal {mark} reads it as a fraction, "
                    "and thousands must be saved without digit grouping"
                )
        is_halved = 2 * len(self._names) == self._width or (
            self._width == 2 and not self._names and self._has_odd_integer
        )
        if self._may_be_fractions and is_halved and not (self._options.delimiter or decimal):
            yield "its commas may be decimal marks; --decimal , reads them so, and --delimiter , reads columns"

    def _doubts_of_layout(self, first: Row) -> Iterator[str]:
        names, columns = self._names, self._labels + self._width
        if doubt := self._skipped.get(min(self._margin + columns, WIDE)):
            yield doubt
        if self._options.header_rows is None:
            if self._heading and not first.cells[0] and _counts_columns(self._heading.cells[1:]):
                yield _heading_or_data(self._heading.line, self._titles - 1)
            if (
                len(names) < columns
                and self._height > 1
                and _counts_columns(first.cells[self._margin + self._labels :])
            ):
                yield _heading_or_data(first.line, self._titles, "column numbers")
            unused = self._heading.cells[: self._margin] if self._heading and len(names) == columns else []
            unused += names[columns:] if columns > 1 and self._delimiter != " " else []
            for name in filter(None, unused):
                yield f"the column {name!r} has a heading but no values; --missing nan fills it"
        if self._options.label_columns is None:
            is_index = self._counts_rows and (self._height > 1 or names)
            is_index = self._width > 1 and (is_index or "".join(names[:1]).lower() in INDEX_HEADINGS)
            is_unheaded_data = not self._counts_rows and NUMBER.fullmatch(first.cells[self._margin])
            if is_unheaded_data if self._labels else is_index:
                yield "the first column may be row labels; --label-columns 1 skips it, and --label-columns 0 reads it"


def write(file: IO[bytes], values: np.ndarray, delimiter: str) -> None:
    """Every number has a point or an exponent, so none can be taken for a label or for half of a fraction."""
    table = np.atleast_2d(values)
    for rows, columns in blocks(table.shape, PIECE):
        end = "\n" if columns.stop == table.shape[1] else delimiter
        file.write(
            "".join(delimiter.join(map(repr, row)) + end for row in widen(table[rows, columns]).tolist()).encode()
        )
