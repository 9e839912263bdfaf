"""Many seeds: their report and their JUnit XML."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from bwgmma.tb.errors import SimulationError, ToolError
from tests.support.runs import regression


def by_seed(run):
    """Stands in for a testbench, with two kinds of failure and a crash."""
    if run.seed == 8:
        raise ToolError("vvp was killed by SIGSEGV \x1b[0m")
    if run.seed == 5:
        raise SimulationError("at cycle 7, o_d has X or Z bits: 01XX")
    run.compare(
        "sum", np.array([run.seed % 3 == 0]), np.array([False]), None, lambda _: "a & <b>", None, lambda _: run.seed
    )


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
