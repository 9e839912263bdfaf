"""Finding tools, running them, and the cache."""

import dataclasses
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bwgmma import DotConfig
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import icarus, process, tools
from bwgmma.tb.toolchain.cache import cached


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """A folder that is the whole of PATH, with an empty cache that may not be filled."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("BWGMMA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("BWGMMA_NO_INSTALL", "1")
    return tmp_path


def fake_verilator(folder, version):
    (folder / "verilator").write_text(f"#!/bin/sh\necho Verilator {version} 2025-01-01\n")
    (folder / "verilator").chmod(0o755)


def test_a_new_enough_tool_on_the_path_is_used(bare_machine):
    fake_verilator(bare_machine, "5.100")
    assert tools.find(tools.VERILATOR) == tools.Tool(bare_machine / "verilator", "5.100")


def test_an_old_tool_is_not(bare_machine):
    fake_verilator(bare_machine, "5.006")
    with pytest.raises(ToolError, match=r"version 5\.006 \(5\.036 or newer is needed\)"):
        tools.find(tools.VERILATOR)


def test_a_missing_simulator_is_an_error_and_never_the_model(bare_machine, command):
    np.save("x.npy", np.ones(3))
    command.refuses("convert", "x.npy", "-o", "y.npy", "--backend", "icarus", because="iverilog is not on PATH")


def test_an_interrupted_build_is_made_again(bare_machine):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("entry", interrupted)
    folder = cached("entry", lambda folder: (folder / "whole").touch())
    assert (folder / "whole").exists() and not (folder / "half").exists()


def test_concurrent_runs_share_one_build(bare_machine):
    builds = []

    def make(folder):
        builds.append(folder)
        time.sleep(0.2)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: cached("entry", make), range(4)))) == 1
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("print('Error: no licence'); raise SystemExit(3)", "status 3: Error: no licence"),
        ("import os; os.kill(os.getpid(), 9)", "killed by SIGKILL"),
    ],
)
def test_a_failing_program_is_named_with_its_cause(script, cause):
    with pytest.raises(ToolError, match=cause):
        process.run([sys.executable, "-c", script])


def test_a_silent_program_is_stopped():
    with pytest.raises(ToolError, match="without output"):
        process.run([sys.executable, "-c", "import time; time.sleep(600)"], silence=0.5)


def test_what_is_never_used_is_deleted_after_an_install(bare_machine, monkeypatch):
    async def install(packages, prefix):
        for name in ("bin/tool", "bin/python3", "share/locale/archive"):
            (prefix / name).parent.mkdir(parents=True, exist_ok=True)
            (prefix / name).touch()

    monkeypatch.delenv("BWGMMA_NO_INSTALL")
    monkeypatch.setattr(tools, "_install", install)
    prefix = tools.conda_environment("tool", ("tool==1",), "tool is missing", ("bin/python*", "*/locale"))
    assert [path.name for path in prefix.glob("*/*")] == ["tool"]


def test_an_icarus_build_that_was_cut_short_is_not_cached(monkeypatch):
    plain = design_of(DotConfig())
    design = dataclasses.replace(plain, text=f"{plain.text}// {uuid.uuid4()}\n")
    icarus.runner()
    with monkeypatch.context() as patch, pytest.raises(ToolError, match="stopped before it had compiled"):
        patch.setattr(process, "run", lambda *_, **__: "")
        icarus.build(design)
    assert icarus.build(design).stat().st_size
