"""Where independent runs go: to this machine's cores or a Dask cluster, behind one `concurrent.futures` interface."""

import argparse
import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from functools import cache
from pathlib import Path
from typing import Any

from bwgmma import model, rtl, tb
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import digest

USUAL_WORKERS = 8  # At most, unless more are asked for: a compiler or a proof can take a gigabyte.
SOURCE_SUFFIXES = (".py", ".cpp", ".h", ".vh", ".npz")


def add_options(parser: argparse.ArgumentParser) -> None:
    """`--workers` and `--cluster`, which are the arguments of `executor`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--workers", type=int, metavar="N", help=f"runs at once (default: one for each core, up to {USUAL_WORKERS})"
    )
    group.add_argument("--cluster", metavar="ADDRESS", help="of a Dask scheduler, whose workers then do the runs")


def executor(workers: int | None = None, cluster: str | None = None) -> contextlib.AbstractContextManager[Executor]:
    """A task must be picklable, give its result as a value, and bear being run again after a worker's death."""
    if cluster is not None:
        return _connected(cluster)
    if workers is not None and workers < 1:
        raise ValueError(f"--workers must be at least 1, not {workers}")
    return process.workers(workers or min(len(os.sched_getaffinity(0)), USUAL_WORKERS))


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise ToolError(f"--cluster needs Dask: {process.install_command('cluster')}") from None
    if not address:  # Dask would start a cluster of its own.
        raise ValueError("--cluster needs a scheduler's address, such as tcp://HOST:8786")
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ToolError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        if not client.nthreads():
            process.notice(f"waiting for a worker to join {address}")
        try:
            yield _SameSources(client.get_executor(pure=False))
        except CancelledError:
            raise ToolError(f"the Dask scheduler at {address} went away, or cancelled the runs") from None
        except KilledWorker as error:
            raise ToolError(f"a run killed one Dask worker after another, the last at {error.last_worker}") from None


class _SameSources(Executor):
    """A worker with another checkout would pass or fail other RTL than the user's, so it must refuse."""

    def __init__(self, remote: Executor) -> None:
        self._remote = remote

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._remote.submit(_run_if_same, _sources(), fn, args, kwargs)


def _run_if_same(sources: str, task: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if sources != _sources():
        raise ToolError(
            f"the Dask worker on {socket.gethostname()} has other RTL, golden model or testbenches than this machine: "
            "give it the same checkout, and restart it"
        )
    return task(*args, **kwargs)


@cache
def _sources() -> str:
    """As they were at this process's first task, since Python does not load them again."""
    files = [path for package in (model, rtl, tb) for path in sorted(Path(package.__path__[0]).rglob("*"))]
    return digest([path.read_bytes() for path in files if path.suffix in SOURCE_SUFFIXES])
