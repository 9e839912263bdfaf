"""Many seeds: their report, their JUnit XML, and the same runs on a Dask cluster."""

import os
import re
import socket
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from cluster import local_cluster, wait_for

from bwgmma.cli.benches import BENCHES
from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import E4M3
from bwgmma.model.modes import Rounding
from bwgmma.tb.benches import convert
from bwgmma.tb.benches.bench import Bench
from bwgmma.tb.errors import SimulationError, ToolError
from bwgmma.tb.toolchain import executors

SMALLEST = ConvertConfig(1, (E4M3,), (Rounding.NEAREST_EVEN,), generator=False)


def by_seed(run):
    """Stands in for a testbench, with two kinds of failure and a crash."""
    if run.seed == 8:
        raise ToolError("vvp was killed by SIGSEGV \x1b[0m")
    if run.seed == 5:
        raise SimulationError("at cycle 7, o_d has X or Z bits: 01XX")
    run.compare(
        "sum", np.array([run.seed % 3 == 0]), np.array([False]), None, lambda _: "a & <b>", None, lambda _: run.seed
    )


def small_converter(run):
    """Real RTL. Even seeds fail, so that failures travel too. A worker can be told to linger until it is killed."""
    convert.check_requests(run, run.simulation(SMALLEST), *convert.random_requests(run.rng, SMALLEST, 30))
    if (order := Path(os.environ.get("BWGMMA_CACHE", ""), "linger")).exists():
        order.with_name("lingering").write_text(str(run.seed))
        time.sleep(600)
    if run.seed % 2 == 0:
        run.fail(f"planted, after {run.cycles} cycles")


def regression(command, monkeypatch, bench, *options):
    monkeypatch.setitem(BENCHES, "convert", Bench("convert", bench))
    assert command.status("sim", "--bench", "convert", "--sim", "icarus", *options) == 1, command.err
    return command.out


def test_failures_are_grouped_and_each_has_its_replay(command, monkeypatch):
    shown = regression(command, monkeypatch, by_seed, "--seed", 2, "--seeds", 8)
    assert re.search(r"convert +icarus +6 +3 +0 +FAILED with 5 of 8 seeds", shown)
    assert re.findall(r"^(\w+): convert on icarus, with (.*)", shown, re.MULTILINE) == [
        ("FAILED", "seeds 3, 6, 9"),
        ("FAILED", "seed 5"),
        ("ERROR", "seed 8"),
    ]
    assert re.findall(r"replay: .* --sim icarus --seed (\d) --waves", shown) == list("36958")

    root = ElementTree.parse("junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["8", "4", "1"]
    cases = {case.get("name"): case for case in root.iterfind("testsuite[@name='convert.icarus']/testcase")}
    assert list(cases) == [f"seed {n}" for n in range(2, 10)]
    assert cases["seed 2"].find("failure") is None and "SIGSEGV" in cases["seed 8"].find("error").get("message")
    assert re.search(r"(?s)at cycle 6:\na & <b>.*replay: .* --seed 6 --waves", cases["seed 6"].find("failure").text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--seeds", 0], "--seeds"),
        (["--seed", 2**32 - 1, "--seeds", 2], "--seeds"),
        (["--seeds", 2, "--waves"], "one seed"),
        (["--cluster", "tcp://127.0.0.1:1", "--waves"], "on this machine"),
        (["--cluster", "tcp://127.0.0.1:1", "--workers", 2], "not allowed with"),
        (["--cluster", ""], "address"),
        (["--workers", 0], "--workers"),
        (["--junit", "missing/junit.xml"], "does not exist"),
        (["--bench", "dot", "--bench", "kernels", "--sim", "icarus"], "kernels runs on verilator only"),
        (["--bench", "dot", "--all"], "not allowed with"),
    ],
)
def test_options_that_cannot_be_followed_are_refused_before_any_run(command, options, cause):
    command.refuses("sim", *options, because=cause)


def test_an_address_without_a_scheduler_is_an_error(command):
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
