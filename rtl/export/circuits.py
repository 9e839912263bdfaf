"""Lowers elaborated modules to RTLIL, on all cores, and keeps each result.

Lowering is most of an export's time. A worker gets nothing of a module but its bytes, so those bytes can name the
result in a cache: a module is lowered again only if it has changed, whichever unit holds it.
"""

import contextlib
import hashlib
import io
import itertools
import os
import pickle
import subprocess
import sys
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from amaranth.hdl import Fragment, Instance, MemoryInstance, Signal  # pyright: ignore[reportAttributeAccessIssue]

from bwgmma.rtl.export import lowering
from bwgmma.rtl.export.errors import ToolError

BYTES_A_WORKER = 500_000  # Less than this does not repay the start of a process.


def frozen(fragment: Any, ports: dict[str, Any]) -> bytes:
    """A module's circuit, without what depends on the blocks that were made before it."""
    numbers = itertools.count(-1, -1)  # Amaranth's own, which a worker may need, count upward.

    def signal(each: Any) -> Any:
        return object.__new__, (Signal,), vars(each) | {"duid": next(numbers)}

    def part(each: Any) -> Any:
        return object.__new__, (type(each),), vars(each) | {"origins": None, "generated": {}}

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {Signal: signal} | dict.fromkeys((Fragment, Instance, MemoryInstance), part)
    pickler.dump((fragment, ports))
    return file.getvalue()


def lowered(circuits: Sequence[bytes], cache: Path | None) -> list[str]:
    """The RTLIL of each frozen circuit."""
    method = Path(lowering.__file__).read_bytes() + version("amaranth").encode()
    names = {each: f"{hashlib.sha256(method + each).hexdigest()[:32]}.il" for each in circuits}
    known = {each: (cache / name).read_text() for each, name in names.items() if cache and (cache / name).exists()}
    shares = _shares([each for each in names if each not in known])
    with ThreadPoolExecutor(max(len(shares), 1)) as pool:
        for each, text in zip(itertools.chain(*shares), itertools.chain(*pool.map(_lower, shares)), strict=True):
            known[each] = text
            if cache:
                _keep(cache / names[each], text)
    return [known[each] for each in circuits]


def _shares(circuits: list[bytes]) -> list[list[bytes]]:
    """The circuits of each worker. The time that one takes follows its size."""
    count = min(len(os.sched_getaffinity(0)), -(-sum(map(len, circuits)) // BYTES_A_WORKER), len(circuits))
    shares: list[list[bytes]] = [[] for _ in range(count)]
    for circuit in sorted(circuits, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(circuit)
    return shares


def _lower(circuits: list[bytes]) -> list[str]:
    # Not `multiprocessing`, which either forks our threads or runs the user's script again.
    command = [sys.executable, "-P", lowering.__file__]
    done = subprocess.run(command, input=pickle.dumps(circuits), capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or f"its process ended with status {done.returncode}"
        raise ToolError(f"Amaranth could not lower the design: {cause}")
    return pickle.loads(done.stdout)


def _keep(path: Path, text: str) -> None:
    """A cache that is full or read-only only costs time."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
