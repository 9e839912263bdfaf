"""All that one command writes: checked before its work starts, and written together at its end."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from bwgmma.files import csv, npy, safetensors
from bwgmma.files.atomic import check_file, whole_file
from bwgmma.files.locations import CONTAINERS, TABLES, locate


def is_same_file(one: Path, other: Path) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


class Outputs:
    """Each output has a key. None of them may replace one of `inputs`, unless it is added as its successor."""

    def __init__(self, inputs: Iterable[Path] = ()) -> None:
        self._inputs = list(inputs)
        self._files: dict[Path, dict[str, str]] = {}  # The name in the file for each key.
        self._may_replace: dict[Path, list[Path]] = {}
        self._is_unnamed: set[Path] = set()
        self.packed: dict[str, str] = {}  # For each key whose array is bytes from `pack`, their format.

    def add_array(
        self, key: str, location: str, ndim: int = 0, *, successor_of: Iterable[str] = (), default_name: str = ""
    ) -> None:
        """In an archive its name is the one that the location gives, or `default_name`, or `key`."""
        path, name = locate(location)
        if path.suffix.lower() in TABLES and ndim > 2:
            raise ValueError(f"cannot write {path}: CSV holds two axes, and the result has {ndim}")
        path = self._add(key, path, name or default_name or key, shares=path.suffix.lower() in CONTAINERS)
        self._may_replace.setdefault(path, []).extend(locate(each)[0] for each in successor_of)
        self._is_unnamed |= set() if name else {path}

    def add_file(self, key: str, path: Path) -> None:
        self._add(key, path, "", shares=False)

    def _add(self, key: str, path: Path, name: str, *, shares: bool) -> Path:
        path = next((each for each in self._files if is_same_file(each, path)), path)
        names = self._files.setdefault(path, {})
        if names and (
            not shares or not all(names.values()) or name in names.values() or path.suffix.lower() not in CONTAINERS
        ):
            raise ValueError(f"cannot write {path}: {next(iter(names))} and {key} would both go there")
        names[key] = name
        return path

    def check(self) -> "Outputs":
        """Refuses now what `write` would refuse after a long run."""
        for path, names in self._files.items():
            replaced, allowed = (
                sum(is_same_file(path, each) for each in paths)
                for paths in (self._inputs, self._may_replace.get(path, []))
            )
            if replaced > allowed:
                raise ValueError(f"cannot write {path}: it is an input of another kind")
            check_file(path)
            held = _members(path) if all(names.values()) else []
            if set(held) - set(names.values()) and (len(held) > 1 or path not in self._is_unnamed):
                raise ValueError(f"cannot write {path}: that would drop the other arrays in it")
        return self

    def write(self, contents: Mapping[str, np.ndarray | bytes]) -> None:
        """Formats that the file type lacks are written as unsigned codes. CSV gets exact decimal values."""
        with contextlib.ExitStack() as stack:
            for path, names in self._files.items():
                file = stack.enter_context(whole_file(path))
                packed = {name: self.packed[key] for key, name in names.items() if key in self.packed}
                _write(file, path.suffix.lower(), {name: contents[key] for key, name in names.items()}, packed)
                file.flush()


def _members(path: Path) -> list[str]:
    """What is damaged holds nothing to lose."""
    if path.suffix.lower() not in CONTAINERS or not path.exists() or not path.stat().st_size:
        return []
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.File(path).names
        with npy.opened_archive(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except ValueError:
        return []


def _write(file: IO[bytes], suffix: str, contents: Mapping[str, np.ndarray | bytes], packed: Mapping[str, str]) -> None:
    arrays = {name: each for name, each in contents.items() if isinstance(each, np.ndarray)}
    first = next(iter(contents.values()))
    if isinstance(first, bytes):
        file.write(first)
    elif suffix == ".npz":
        npy.write_members(file, arrays, packed)
    elif suffix == ".safetensors":
        safetensors.write(file, arrays)
    elif suffix == ".npy":
        npy.write(file, first)
    else:
        csv.write(file, first, "\t" if suffix == ".tsv" else ",")
