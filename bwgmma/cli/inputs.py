"""The files that a command reads, and the options that say how."""

import argparse
import codecs
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli.common import Options, Parser, note
from bwgmma.files.archives import Member
from bwgmma.files.csv import TableOptions
from bwgmma.files.outputs import Outputs, is_same_file
from bwgmma.model.formats import FORMATS, FP64, SCALE_DTYPE
from bwgmma.model.rounding import widen
from bwgmma.progress import PIECE, blocks, pieces_of

# No command holds more than 20 bytes for each, so 16 GiB serve this many.
MAX_ELEMENTS = 2**29
DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def _choice(*allowed: str) -> Callable[[str], str]:
    return lambda text: arguments.one_of("it", text.lower(), allowed)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"it must be a whole number from 0, not {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    mark = DELIMITERS.get(text.lower(), text)
    if len(mark) != 1 or mark.isalnum() or mark in '".+-\r\n':
        raise ValueError(f"it must be one mark that no number holds, `tab` or `space`, not {text!r}")
    return mark


def _comments(text: str) -> str:
    if text.lower() != "none" and (not text or any(mark.isalnum() or mark in '".+- ' for mark in text)):
        raise ValueError(f"it must be marks that no number holds, or `none`, not {text!r}")
    return "" if text.lower() == "none" else text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise ValueError(f"there is no encoding {text!r}") from None
    return TableOptions.encoding if codecs.lookup(text).name == "utf-8" else text


TABLE_OPTIONS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "delimiter": (_delimiter, "MARK", "between cells: any one mark, tab or space"),
    "decimal": (_choice(".", ","), "MARK", "the decimal mark: . or ,"),
    "header_rows": (_count, "N", "rows above the numbers, not counting comments and empty ones"),
    "label_columns": (_count, "N", "columns to the left of the numbers"),
    "missing": (float, "VALUE", "what an empty cell or an NA stands for, such as nan"),
    "empty_rows": (_choice("skip", "keep"), "WHAT", "skip, or keep as missing values"),
    "comments": (_comments, "MARKS", "that start a comment line, or none"),
    "encoding": (_encoding, "NAME", "default: utf-8"),
}


def add_input_options(parser: Parser) -> None:
    def for_a_file(parse: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
        def parsed(text: str) -> tuple[str, Any]:
            file, _, value = text.rpartition("=") if len(text) > 1 else ("", "", text)
            try:
                return file, parse(value)
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        return parsed

    parser.add_argument(
        "--max-elements",
        type=int,
        default=MAX_ELEMENTS,
        metavar="N",
        help="in the inputs and the result together (default: 2^29, which 16 GiB of memory serve)",
    )
    group = parser.add_argument_group("text tables", "Each applies to every table, or as FILE=VALUE to one.")
    for name, (parse, metavar, meaning) in TABLE_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, type=for_a_file(parse), action="append", default=[], metavar=metavar, help=meaning)


class Inputs:
    """Reads a command's files, and counts their elements against its limit."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._elements = 0
        self._paths: list[Path] = []

    def count(self, name: str, shape: tuple[int, ...], replaces: int = 0) -> None:
        arguments.check_size(name, shape)
        self._elements += math.prod(shape) - replaces
        if self._elements > self.options.max_elements:
            raise ValueError(
                f"{name} has the shape {shape}, which takes the inputs and the result past the limit of "
                f"{self.options.max_elements:,} elements; --max-elements raises it"
            )

    def outputs(self, *other_inputs: Path) -> Outputs:
        """For use once all inputs are read."""
        for name in TABLE_OPTIONS:
            for file, _ in getattr(self.options, name):
                if file and not any(is_same_file(Path(file), path) for path in self._paths):
                    raise ValueError(f"--{name.replace('_', '-')} names {file}, which is not an input")
        return Outputs([*self._paths, *other_inputs])

    def read(self, location: str) -> np.ndarray:
        self._paths.append(path := files.locate(location)[0])
        table = TableOptions()
        for name in TABLE_OPTIONS:
            for file, value in sorted(getattr(self.options, name), key=lambda pair: bool(pair[0])):
                if not file or is_same_file(Path(file), path):
                    table = dataclasses.replace(table, **{name: value})
        values = files.read(location, note, table, lambda shape: self.count("the array", shape))
        if not values.size:
            raise ValueError(f"{location} holds no values: its shape is {values.shape}")
        return arguments.array(location, values)

    def read_beside(self, member: Member, name: str) -> np.ndarray:
        """Another array of the member's archive or checkpoint, which counts as a part of that input."""
        values = files.read(f"{member.places[name]}:{name}", check_shape=lambda shape: self.count(name, shape))
        return arguments.array(name, values)

    def read_scales(self, location: str) -> np.ndarray:
        """Bytes are E8M0 codes. Numbers must be powers of two, unless the file says that they are E4M3."""
        stored = self.read(location)
        if stored.itemsize == 1:
            return stored.view(SCALE_DTYPE) if holds_codes(stored) else stored
        if (scales := as_powers_of_two(stored)) is None:
            raise ValueError(f"{location} must hold E8M0 codes as bytes, or powers of two from 2^-127 to 2^127")
        return scales


def as_powers_of_two(values: np.ndarray) -> np.ndarray | None:
    """As E8M0, if that holds them all."""
    with np.errstate(all="ignore"):
        scales = values.astype(np.float32).astype(SCALE_DTYPE)
    return scales if _equal(scales, values) else None


def holds_codes(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" or values.dtype.type is np.void


def as_floats(location: str, values: np.ndarray, codes: str | None, option: str) -> np.ndarray:
    """A file's array as floats. `codes`, set by `option`, is the format of a file that states none."""
    if holds_codes(values):
        if codes is None:
            raise ValueError(f"{location} holds codes and does not say of which format; name it with {option}")
        fmt = FORMATS[codes]
        if values.itemsize != fmt.dtype.itemsize:
            raise ValueError(f"{location} holds {8 * values.itemsize}-bit codes, which are not {fmt.name}")
        values = values.view(fmt.dtype)
    elif values.dtype.kind == "i":
        if max(int(values.max()), -int(values.min())) > 2**53:
            raise ValueError(f"{location} holds integers past 2^53, which no float format keeps exactly")
        values = widen(values)
    return arguments.floats(location, values)[0]


def without_float64(location: str, values: np.ndarray) -> np.ndarray:
    """The hardware reads FP32 at most."""
    if values.dtype != FP64.dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float32)
    if count_of(np.isinf, rounded) != count_of(np.isinf, values):
        raise ValueError(f"{location} holds values beyond the range of float32")
    if not _equal(rounded, values):
        note(f"{location}: rounded from float64 to float32")
    return rounded


def count_of(test: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> int:
    return sum(int(test(widen(piece)).sum()) for piece in pieces_of(values, PIECE))


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    one, other = np.atleast_1d(one, other)
    return all(np.array_equal(widen(one[part]), other[part], equal_nan=True) for part in blocks(one.shape, PIECE))
