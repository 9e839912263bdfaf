"""Finding tools, running them, and the cache."""

import dataclasses
import errno
import os
import resource
import shlex
import shutil
import subprocess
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
from bwgmma.tb.toolchain.cache import cached, temporary_folder


def test_a_tool_that_lacks_address_space_gives_a_message(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "bwgmma", "verilog", "convert", "-o", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1 and "ulimit -v" in done.stderr and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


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


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_cache_is_named_and_keeps_nothing_of_the_entry(bare_machine):
    def make(folder):
        (folder / "half").touch()
        process.run([sys.executable, "-c", "print('error', open('/dev/full', 'wb', 0).write(b'x'))"], cwd=folder)

    with pytest.raises(ToolError, match=r"the cache .*cache is full: .* BWGMMA_CACHE"):
        cached("entry", make)
    assert not (bare_machine / "cache" / "entry").exists()


def test_what_a_tool_wrote_onto_a_full_disk_is_not_trusted(bare_machine, monkeypatch):
    full = shutil.disk_usage(bare_machine)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(ToolError, match="is full"):
        cached("entry", lambda folder: (folder / "cut short").touch())
    assert not (bare_machine / "cache" / "entry").exists()
    with pytest.raises(ToolError, match=r"the temporary folder .* is full: .* TMPDIR"), temporary_folder() as folder:
        pass
    assert not folder.exists()


def test_global_memory_reserves_its_space_where_a_store_would_give_sigbus(command, monkeypatch):
    np.save("a.npy", np.ones((2, 2), np.float32))
    monkeypatch.setattr(os, "posix_fallocate", no_space)
    command.refuses("gemm", "a.npy", "a.npy", "-o", "d.npy", "--backend", "verilator", because="folder is full")


def test_a_printed_command_runs_without_an_activated_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.defpath)
    for folder in (tmp_path, os.path.dirname(sys.prefix)):
        monkeypatch.chdir(folder)
        done = subprocess.run(process.own_command("--version"), shell=True, capture_output=True, text=True, timeout=60)
        assert done.stdout.startswith("bwgmma ")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    assert shlex.split(process.own_command("sim", "my waves")) == ["bwgmma", "sim", "my waves"]


def test_the_tools_folders_can_go_onto_the_path(command):
    folders = command("tools", "icarus", "verilator", "--path").strip()
    assert shutil.which("vvp", path=folders) and shutil.which("verilator", path=folders)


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
    async def install(packages, prefix, left_out):
        for name in ("bin/tool", "bin/python3", "share/locale/archive"):
            (prefix / name).parent.mkdir(parents=True, exist_ok=True)
            (prefix / name).touch()

    monkeypatch.delenv("BWGMMA_NO_INSTALL")
    monkeypatch.setattr(tools, "_install", install)
    prefix = tools.conda_environment("tool", ("tool==1",), "tool is missing", ("bin/python*", "*/locale"))
    assert [path.name for path in prefix.glob("*/*")] == ["tool"]


def test_what_only_a_left_out_package_needs_is_not_fetched():
    needs = {"tool": ["python", "libz >=1.3", "__glibc >=2.17"], "libz": ["libgcc"], "libgcc": [], "tk": ["libz"]}
    assert tools._reached(["tool==1"], needs) == {"tool", "libz", "libgcc"}


def test_an_icarus_build_that_was_cut_short_is_not_cached(monkeypatch):
    plain = design_of(DotConfig())
    design = dataclasses.replace(plain, text=f"{plain.text}// {uuid.uuid4()}\n")
    icarus.runner()
    with monkeypatch.context() as patch, pytest.raises(ToolError, match="stopped before it had compiled"):
        patch.setattr(process, "run", lambda *_, **__: "")
        icarus.build(design)
    assert icarus.build(design).stat().st_size
