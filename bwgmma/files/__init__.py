"""Arrays in `.npy`, `.npz`, `.safetensors` and CSV files. `FILE:NAME` picks one array of several."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bwgmma import checkpoints
from bwgmma.arguments import check_size
from bwgmma.files import csv, npy, safetensors
from bwgmma.files.csv import TableOptions
from bwgmma.files.locations import CONTAINERS, locate
from bwgmma.files.outputs import Outputs


def read(
    location: str,
    note: Callable[[str], object] = lambda text: None,
    table: TableOptions = TableOptions(),  # noqa: B008
    check_shape: Callable[[tuple[int, ...]], object] = functools.partial(check_size, "the array"),  # noqa: B008
) -> np.ndarray:
    """Codes whose format the file does not state come back as unsigned integers or as raw `V1` bytes."""
    path, name = locate(location)
    try:
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        match path.suffix.lower():
            case ".npy":
                return npy.read(path, check_shape)
            case ".npz":
                return npy.read_member(path, _pick(npy.members(path), name), check_shape)
            case ".safetensors":
                return safetensors.read(path, _pick(safetensors.members(path), name), check_shape)
            case _:
                values = csv.read(path, note, table)
                check_shape(values.shape)
                return values
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None


def companions(location: str) -> tuple[Path, str, list[str]]:
    """For an array that `read` has read: its file, its name, and the names of the scales beside it."""
    path, name = locate(location)
    if path.suffix.lower() not in CONTAINERS:
        return path, "", []
    names = npy.members(path) if path.suffix.lower() == ".npz" else safetensors.members(path)
    name = _pick(names, name)
    return path, name, checkpoints.companions(name, names)


def _pick(names: list[str], name: str | None) -> str:
    """One array with its scales counts as one."""
    if name is None and names and len(checkpoints.companions(first := min(names, key=len), names)) == len(names) - 1:
        return first
    if name in names:
        return name
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    if not names:
        raise ValueError("it holds no arrays")
    if name is None:
        raise ValueError(f"it holds {len(names)} arrays, so name one as FILE:NAME ({listed})")
    raise ValueError(f"it has no array {name!r}, only {listed}")


def check_writable(location: str, ndim: int = 0, default_name: str = "result") -> Outputs:
    outputs = Outputs()
    outputs.add_array(default_name, location, ndim)
    return outputs.check()


def write(location: str, values: np.ndarray, default_name: str = "result") -> None:
    check_writable(location, values.ndim, default_name).write({default_name: values})
