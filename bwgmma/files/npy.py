"""numpy's files. The header is read here because numpy refuses what it writes for E5M2 arrays."""

import ast
import math
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from bwgmma.api.packing import unpack
from bwgmma.model.formats import BF16, E5M2, FLOAT_FORMATS, SCALE_DTYPE, TF32

# What `np.save` writes for the only ml_dtypes types that can be told from their description.
ML_DTYPES = {"<f1": E5M2.dtype, "|f1": E5M2.dtype, "<V2": BF16.dtype, "|V2": BF16.dtype}
LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}  # Of the header's length, in each version.
MAX_HEADER_BYTES = 10_000
MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # At best, 2 bits stand for 258 bytes.
BYTES_AT_ONCE = 1 << 24
# numpy ignores a member's comment in an archive, so that is where we name the format of its codes.
FORMAT_COMMENT, PACKED = "bwgmma.format:", "packed "
CODE_TYPES = {fmt.name: fmt.dtype for fmt in FLOAT_FORMATS if fmt != TF32} | {"e8m0": SCALE_DTYPE}
ShapeCheck = Callable[[tuple[int, ...]], object]


def read(path: Path, check_shape: ShapeCheck) -> np.ndarray:
    with path.open("rb") as file:
        return _read(file, path.stat().st_size, check_shape)


def members(path: Path) -> list[str]:
    with opened_archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_member(path: Path, name: str, check_shape: ShapeCheck) -> np.ndarray:
    with opened_archive(path) as archive:
        entry = archive.getinfo(f"{name}.npy")
        if entry.flag_bits & 1:
            raise ValueError("it is encrypted")
        if entry.compress_type not in MAX_EXPANSION:
            raise ValueError("it is compressed in a way that numpy never writes; save it with savez_compressed")
        room = path.stat().st_size - entry.header_offset
        if entry.compress_size > room or entry.file_size > MAX_EXPANSION[entry.compress_type] * entry.compress_size:
            raise zipfile.BadZipFile(f"{name} cannot be as large as it claims")
        with archive.open(entry) as file:
            values = _read(file, entry.file_size, check_shape)
    comment = entry.comment.decode(errors="replace")
    return _in_format(values, comment.removeprefix(FORMAT_COMMENT)) if comment.startswith(FORMAT_COMMENT) else values


def _in_format(codes: np.ndarray, stated: str) -> np.ndarray:
    dtype = CODE_TYPES.get(fmt := stated.removeprefix(PACKED))
    if dtype is None or codes.dtype != (f"u{dtype.itemsize}" if fmt == stated else np.uint8):
        raise ValueError(f"it gives an array of {codes.dtype} the format {stated!r}, which is not supported")
    return codes.view(dtype) if fmt == stated else unpack(codes, fmt)


@contextmanager
def opened_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError) as error:
        raise ValueError(f"it is damaged or not an .npz file ({error})") from None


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
    if magic[6:] not in LENGTH_BYTES:
        raise ValueError(f"it is in version {magic[6]}.{magic[7]} of numpy's format, which is not supported")
    if (length := int.from_bytes(file.read(LENGTH_BYTES[magic[6:]]), "little")) > MAX_HEADER_BYTES:
        raise ValueError(f"its header is damaged, or past the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        with warnings.catch_warnings(action="ignore"):  # Python and numpy remark on odd spellings.
            dtype, shape, order = _fields(ast.literal_eval(file.read(length).decode().strip()))
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        raise ValueError("its header is damaged or cut short") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if dtype.names or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"it holds records of {dtype}, not numbers")
    return dtype, shape, order


def _fields(header: object) -> tuple[np.dtype, tuple[int, ...], bool]:
    match header:
        case {"descr": str() | list() as kind, "shape": tuple(shape), "fortran_order": bool(order), **others}:
            if not others and all(type(size) is int and size >= 0 for size in shape):
                return np.dtype(ML_DTYPES.get(kind, kind) if isinstance(kind, str) else kind), shape, order
    raise ValueError


def as_numpy_type(values: np.ndarray) -> np.ndarray:
    return values if issubclass(values.dtype.type, np.number | np.bool) else values.view(f"u{values.itemsize}")


def write(file: IO[bytes], values: np.ndarray) -> None:
    np.save(file, as_numpy_type(values), allow_pickle=False)


def write_members(file: IO[bytes], arrays: Mapping[str, np.ndarray], packed: Mapping[str, str]) -> None:
    """`packed` has the format of each array that is bytes from `pack`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            if name in packed:
                entry.comment = (FORMAT_COMMENT + PACKED + packed[name]).encode()
            elif as_numpy_type(values) is not values:
                fmt = next(fmt for fmt, dtype in CODE_TYPES.items() if dtype == values.dtype)
                entry.comment = (FORMAT_COMMENT + fmt).encode()
            with archive.open(entry, "w", force_zip64=True) as member:
                write(member, values)
