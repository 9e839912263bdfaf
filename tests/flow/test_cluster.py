"""A regression on a Dask cluster gives the results of a local one."""

import os
import re
import socket
import threading
import time
from pathlib import Path

import pytest

from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import E4M3
from bwgmma.model.modes import Rounding
from bwgmma.tb.benches import convert
from bwgmma.tb.toolchain import executors
from tests.support.cluster import local_cluster, wait_for
from tests.support.runs import regression

SMALLEST = ConvertConfig(1, (E4M3,), (Rounding.NEAREST_EVEN,), generator=False)


def small_converter(run):
    """Real RTL. Even seeds fail, so that failures travel too. A worker can be told to linger until it is killed."""
    convert.check_requests(run, run.simulation(SMALLEST), *convert.random_requests(run.rng, SMALLEST, 30))
    if (order := Path(os.environ.get("BWGMMA_CACHE", ""), "linger")).exists():
        order.with_name("lingering").write_text(str(run.seed))
        time.sleep(600)
    if run.seed % 2 == 0:
        run.fail(f"planted, after {run.cycles} cycles")


def test_an_address_without_a_scheduler_is_an_error(command):
    pytest.importorskip("distributed")  # First, or the end of `set` would remove the defaults that it brings.
    dask = pytest.importorskip("dask")
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        ours.bind(("127.0.0.1", 0))  # It never listens.
        command.refuses("sim", "--cluster", f"127.0.0.1:{ours.getsockname()[1]}", because="no Dask scheduler answers")


def test_a_cluster_gives_the_local_results_even_if_a_worker_is_killed(command, monkeypatch, tmp_path):
    pytest.importorskip("distributed")

    def results(*options):
        shown = regression(command, monkeypatch, small_converter, "--seeds", 4, *options)
        return shown, re.sub(r' time="[\d.]+"', "", Path("junit.xml").read_text())

    def kill_in_mid_run():
        wait_for((cluster.caches[0] / "lingering").exists)
        cluster.workers[0].kill()

    local = results()
    assert "FAILED with 2 of 4 seeds" in local[0]
    with local_cluster(tmp_path) as cluster:
        cluster.caches[0].mkdir()
        (cluster.caches[0] / "linger").touch()
        (killer := threading.Thread(target=kill_in_mid_run, daemon=True)).start()
        assert results("--cluster", cluster.address) == local
        killer.join()
        assert cluster.workers[0].wait() == -9
        assert [len(list(cache.glob("icarus/*/design.vvp"))) for cache in cluster.caches] == [1, 1]

        # Only in this process, so the remaining worker seems to have another checkout.
        monkeypatch.setattr(executors, "digest", lambda *_: "edited")
        monkeypatch.setattr(executors, "_sources", executors._sources.__wrapped__)
        command.refuses("sim", "--bench", "dot", "--cluster", cluster.address, because="give it the same checkout")
