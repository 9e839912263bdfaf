"""Arrays in `.npy`, `.npz`, `.safetensors` and CSV files. `FILE:NAME` picks one array of several."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bwgmma.arguments import check_size
from bwgmma.files import archives, csv, npy, safetensors
from bwgmma.files.csv import TableOptions
from bwgmma.files.locations import CONTAINERS, locate


def read(
    location: str,
    note: Callable[[str], object] = lambda text: None,
    table: TableOptions = TableOptions(),  # noqa: B008
    check_shape: Callable[[tuple[int, ...]], object] = functools.partial(check_size, "the array"),  # noqa: B008
) -> np.ndarray:
    """Codes whose format the file does not state come back as unsigned integers or as raw `V1` bytes."""
    found = member(location)
    with _reading(path := found.path if found else locate(location)[0]):
        if found is None and path.suffix.lower() == ".npy":
            return npy.read(path, check_shape)
        if found is None:
            values = csv.read(path, note, table)
            check_shape(values.shape)
            return values
        if found.is_safetensors:
            return safetensors.File(path).read(found.name, check_shape)
        return npy.read_member(path, found.name, check_shape)


def member(location: str) -> archives.Member | None:
    """The array's place in its archive, or None for a file that holds just one."""
    path, name = locate(location)
    if path.suffix.lower() not in CONTAINERS:
        return None
    with _reading(path):
        return archives.find(path, name)


def names_in(archive: Path) -> list[str]:
    with _reading(archive):
        return archives.members(archive)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
