"""The user's cache of tools and builds, and temporary folders.

The cache's entries are named by their content and appear whole or not at all.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from bwgmma.tb.errors import ToolError

FULL_BYTES = 1 << 16  # With less than this free, a write may have been cut short.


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
                try:
                    with _needing_room(cache_root(), "the cache", "BWGMMA_CACHE"):
                        folder.mkdir()
                        make(folder)
                except FullDiskError:  # After other failures the folder stays, since it may hold a tool's log.
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                marker.touch()
    return folder


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    with tempfile.TemporaryDirectory(prefix="bwgmma-") as name, _needing_room(parent, "the temporary folder", "TMPDIR"):
        yield Path(name)


class FullDiskError(ToolError):
    """There is no room in the cache or in the temporary folder."""


@contextlib.contextmanager
def _needing_room(folder: Path, role: str, variable: str) -> Iterator[None]:
    """Tools report a full disk in many ways, and some not at all: they leave a file cut short, and succeed."""
    full = FullDiskError(f"{role} {folder} is full: free some space, or set {variable} to another folder")
    try:
        yield
    except FullDiskError:
        raise
    except (OSError, ToolError) as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)) or _is_full(folder):
            raise full from None
        raise
    if _is_full(folder):
        raise full


def _is_full(folder: Path) -> bool:
    usage = shutil.disk_usage(folder)
    return usage.free < FULL_BYTES < usage.total  # Some file systems give no sizes at all.
