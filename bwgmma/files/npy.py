"""numpy's files. The header is read here because numpy refuses what it writes for E5M2 arrays."""

import ast
import math
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from bwgmma.model.formats import BF16, E5M2

# What `np.save` writes for the only ml_dtypes types that can be told from their description.
ML_DTYPES = {"<f1": E5M2.dtype, "|f1": E5M2.dtype, "<V2": BF16.dtype, "|V2": BF16.dtype}
LONGEST_HEADER = 10_000
BYTES_AT_ONCE = 1 << 24
ShapeCheck = Callable[[tuple[int, ...]], object]


def read(path: Path, check_shape: ShapeCheck) -> np.ndarray:
    with path.open("rb") as file:
        return _read(file, path.stat().st_size, check_shape)


def members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_member(path: Path, name: str, check_shape: ShapeCheck) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(f"{name}.npy")
        if entry.flag_bits & 1:
            raise ValueError("it is encrypted")
        with archive.open(entry) as file:
            return _read(file, entry.file_size, check_shape)


def _read(file: IO[bytes], size: int, check_shape: ShapeCheck) -> np.ndarray:
    dtype, shape, order = _header(file)
    check_shape(shape)
    wanted, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if present != wanted:
        problem = "it is cut short" if present < wanted else "more data follows the array"
        raise ValueError(f"{problem}: the shape {shape} needs {wanted:,} bytes, and there are {present:,}")
    data = np.empty(wanted, np.uint8)
    for start in range(0, wanted, BYTES_AT_ONCE):  # An archive would make a second copy of all that is asked for.
        piece = file.read(BYTES_AT_ONCE)
        if len(piece) != min(BYTES_AT_ONCE, wanted - start):
            raise ValueError("it is cut short")
        data[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
    return data.view(dtype).reshape(shape, order="F" if order else "C")


def _header(file: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], bool]:
    magic = file.read(8)
    if len(magic) < 8 or not magic.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it is not in numpy's format")
    length = int.from_bytes(file.read(2 if magic[6] == 1 else 4), "little")
    try:
        header = ast.literal_eval(file.read(min(length, LONGEST_HEADER)).decode().strip())
        description, shape, order = header["descr"], header["shape"], header["fortran_order"]
        if not isinstance(shape, tuple) or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError
        known = ML_DTYPES.get(description) if isinstance(description, str) else None
        dtype = np.dtype(description) if known is None else known
    except (ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
        raise ValueError("its header is damaged or cut short") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if dtype.names or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"it holds records of {dtype}, not numbers")
    return dtype, shape, bool(order)


def as_numpy_type(values: np.ndarray) -> np.ndarray:
    return values if issubclass(values.dtype.type, np.number | np.bool) else values.view(f"u{values.itemsize}")


def write(file: IO[bytes], values: np.ndarray) -> None:
    np.save(file, as_numpy_type(values), allow_pickle=False)


def write_members(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write(member, values)
