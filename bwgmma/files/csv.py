"""Tables of numbers as text, the way that spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from bwgmma.model.rounding import widen

LARGEST_FILE = 2**28
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE | re.ASCII)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]  # With its line number.


def read(path: Path, note: Callable[[str], object]) -> np.ndarray:
    """A float64 matrix. Blank rows and columns are ignored, and so are rows of text above the numbers."""
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"it is past the limit of {LARGEST_FILE:,} bytes for CSV; use .npy")
    # Only the numbers matter, so a title in another encoding does no harm.
    text = path.read_text("utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8")
    last_line = text.rstrip(" \n").rpartition("\n")[2]
    delimiter = next((mark for mark in ";\t," if mark in last_line), " " if " " in last_line.strip() else ",")
    rows = _rows(text, delimiter)
    first = next((n for n, (_, cells) in enumerate(rows) if any(map(NUMBER.fullmatch, cells))), None)
    if first is None:
        raise ValueError("it holds no numbers")
    titles, rows = rows[:first], rows[first:]
    margin = min(next(n for n, cell in enumerate(cells) if cell) for _, cells in rows)
    rows = [(line, cells[margin:]) for line, cells in rows]
    _check_cells(rows, margin)
    _check_labels(titles[-1][1][margin:] if titles else [], rows, delimiter)
    _check_decimal_marks(rows, delimiter)
    if titles:
        note(f"{path}: the numbers start at line {rows[0][0]}; the text above was skipped")
    return np.array([[float(cell.replace(",", ".")) for cell in cells] for _, cells in rows])


def _rows(text: str, delimiter: str) -> list[Row]:
    """The rows that hold anything, without their empty cells at the end."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None
    return rows


def _check_cells(rows: list[Row], margin: int) -> None:
    first_line, first = rows[0]
    for line, cells in rows:
        for column, cell in enumerate(cells, margin + 1):
            if not NUMBER.fullmatch(cell):
                problem = f"{cell!r} is not a number" if cell else "the cell is empty (write nan if it is meant to be)"
                raise ValueError(f"line {line}, column {column}: {problem}")
        if len(cells) != len(first):
            raise ValueError(f"line {line} has {len(cells)} values, but line {first_line} has {len(first)}")


def _check_labels(header: list[str], rows: list[Row], delimiter: str) -> None:
    """Row and column numbers would pass for data."""
    line, first = rows[0]
    if len(header) == len(first) > 1 and not header[0] and all(header[1:]):
        raise ValueError("the first column has no heading, so it looks like row labels; delete it, or name it")
    if len(header) > len(first) > 1 and delimiter != " ":
        raise ValueError(f"the column {header[len(first)]!r} has a heading but no values")
    counts = len(first) > 2 and first == [str(n) for n in range(len(first))]
    if counts and not header and not all(cell.lstrip("+-").isdigit() for _, cells in rows for cell in cells):
        example = delimiter.join(first[:3])
        raise ValueError(f"line {line} ({example}...) looks like column numbers; delete it, or write its 0 as 0.0")


def _check_decimal_marks(rows: list[Row], delimiter: str) -> None:
    commas, points = ([(line, cell) for line, cells in rows for cell in cells if mark in cell] for mark in ",.")
    if commas and points:
        (line, cell), (other_line, other) = commas[0], points[0]
        raise ValueError(f"line {line} has {cell!r} and line {other_line} has {other!r}: use one decimal mark")
    # A comma between semicolons, and a point anywhere else, is a decimal mark by custom.
    unusual = points if delimiter == ";" else commas
    if unusual and all(THOUSANDS.fullmatch(cell) for _, cell in unusual):
        line, cell = unusual[0]
        raise ValueError(f"line {line}: {cell!r} may be a fraction or thousands; save it without digit grouping")


def write(file: IO[bytes], values: np.ndarray, delimiter: str) -> None:
    for row in np.atleast_2d(widen(values)):
        file.write((delimiter.join(map(repr, row.tolist())) + "\n").encode())
