"""A real Dask scheduler on the loopback address, with two worker processes that each have a cache of their own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from bwgmma.tb.toolchain import process, tools
from tests.support.paths import ROOT

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@dataclass
class Cluster:
    address: str
    workers: list[subprocess.Popen]
    caches: list[Path]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def local_cluster(folder, simulators=("icarus",)):
    """The workers find the simulators on PATH, so that they need not install them again."""
    from distributed import Client

    path = [*os.get_exec_path(), *(str(tools.find(tools.TOOLS[name]).path.parent) for name in simulators)]
    shared = {"PATH": os.pathsep.join(path), "PYTHONPATH": str(ROOT), "TMPDIR": str(folder)}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "dask.log").open("wb"))

        def start(*words, **settings):
            command = [sys.executable, "-m", "dask", *map(str, words), *LOOPBACK]
            return stack.enter_context(process.started(command, folder, os.environ | shared | settings, log))

        start("scheduler", "--port", 0, "--scheduler-file", file := folder / "scheduler.json")
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        address, caches = json.loads(file.read_text())["address"], [folder / f"cache{n}" for n in range(2)]
        workers = [start("worker", address, "--nthreads", 1, "--no-nanny", BWGMMA_CACHE=str(each)) for each in caches]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(len(workers), timeout=300)
        yield Cluster(address, workers, caches)
