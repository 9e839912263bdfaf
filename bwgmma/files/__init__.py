"""Arrays in `.npy`, `.npz`, `.safetensors` and CSV files. `FILE:NAME` picks one array of several."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bwgmma.files import csv, npy, safetensors
from bwgmma.files.atomic import whole_file

Notes = Callable[[str], object]
CONTAINERS = (".npz", ".safetensors")
SUFFIXES = (".npy", *CONTAINERS, ".csv", ".tsv")


def locate(location: str) -> tuple[Path, str | None]:
    """The file, and the array's name if one is given."""
    for suffix in CONTAINERS:
        end = location.lower().rfind(f"{suffix}:") + len(suffix)
        if end >= len(suffix) and not Path(location).is_file():
            return Path(location[:end]), location[end + 1 :]
    path = Path(location)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{location} is not a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file")
    return path, None


def read(location: str, note: Notes = lambda text: None) -> np.ndarray:
    """Codes whose format the file does not state come back as unsigned integers or as raw `V1` bytes."""
    path, name = locate(location)
    try:
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        match path.suffix.lower():
            case ".npy":
                return npy.read(path)
            case ".npz":
                return npy.read_member(path, _pick(npy.members(path), name))
            case ".safetensors":
                return safetensors.read(path, _pick(safetensors.members(path), name))
            case _:
                return csv.read(path, note)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"cannot read {path}: it is damaged or not an .npz file ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None


def _pick(names: list[str], name: str | None) -> str:
    if name is None and len(names) == 1:
        return names[0]
    if name in names:
        return name
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    if not names:
        raise ValueError("it holds no arrays")
    if name is None:
        raise ValueError(f"it holds {len(names)} arrays, so name one as FILE:NAME ({listed})")
    raise ValueError(f"it has no array {name!r}, only {listed}")


def check_writable(location: str, ndim: int = 0) -> None:
    """Refuses now what `write` would refuse after a long run."""
    path, name = locate(location)
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if path.suffix.lower() in (".csv", ".tsv") and ndim > 2:
        raise ValueError(f"cannot write {path}: CSV holds two axes, and the result has {ndim}")
    if path.suffix.lower() in CONTAINERS and path.exists() and path.stat().st_size:
        try:
            held = npy.members(path) if path.suffix.lower() == ".npz" else safetensors.members(path)
        except (ValueError, zipfile.BadZipFile):
            return
        if len(held) > 1 or (name is not None and held and held != [name]):
            raise ValueError(f"cannot write {path}: that would drop the other arrays in it")


def write(location: str, values: np.ndarray, default_name: str = "result") -> None:
    """Formats that the file type lacks are written as unsigned codes. CSV gets exact decimal values."""
    check_writable(location, values.ndim)
    path, name = locate(location)
    with whole_file(path) as file:
        match path.suffix.lower():
            case ".npy":
                npy.write(file, values)
            case ".npz":
                npy.write_member(file, name or default_name, values)
            case ".safetensors":
                safetensors.write(file, name or default_name, values)
            case suffix:
                csv.write(file, values, "\t" if suffix == ".tsv" else ",")
