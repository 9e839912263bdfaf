"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    draft = target.with_name(f".bwgmma-{secrets.token_hex(6)}.part")
    try:
        if target.exists() and not target.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from None


def check_folder(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is not a folder")


def write_folder(path: Path, texts: Mapping[str, str]) -> None:
    path.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        write_text(path / name, text)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode())
