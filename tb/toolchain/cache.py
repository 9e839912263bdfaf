"""The user's cache of tools and builds. Entries are named by their content and appear whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def cache_root() -> Path:
    if chosen := os.environ.get("BWGMMA_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bwgmma"


def digest(*content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:20]


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The folder `name` in the cache, which `make` fills unless an earlier or concurrent run has."""
    folder = cache_root() / name
    # A marker in place of a rename, because installed tools cannot be moved.
    marker = folder / ".complete"
    if not marker.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not marker.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                marker.touch()
    return folder
