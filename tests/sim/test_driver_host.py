"""The C driver compiled for this machine, against mock registers: interrupts, caches and 64-bit pointers."""

import os
import shutil
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from bwgmma.firmware.c_header import defines
from bwgmma.firmware.driver import driver_files
from bwgmma.model.tile import registers
from tests.support.paths import STORED

SOURCES = STORED / "driver_host"
UNDEFINED = ("-fsanitize=undefined", "-fno-sanitize-recover=all")
SANITISED = ("-fsanitize=address", *UNDEFINED)

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="there is no gcc on PATH")


def cases_run(folder, program, *options, only_the_driver=()):
    """Each program checks for itself, and prints how many cases it ran."""
    constants = {f"AT_{name}": registers.address_of(name) for name in registers.REGISTERS}
    constants |= {name: getattr(registers, name) for name in ("BUSY", "JOB_ENDED", "ACKNOWLEDGE_JOB", "STOP_JOB")}
    for name, text in (driver_files() | {"registers.h": defines(constants)}).items():
        (folder / name).write_text(text)
    gcc = ["gcc", "-I.", "-fno-pie", "-no-pie", *options]
    for command in (
        [*gcc, *only_the_driver, "-include", SOURCES / "mock_tile.h", "-c", "bwgmma_driver.c"],
        [*gcc, SOURCES / program, SOURCES / "mock_tile.c", "bwgmma_driver.o"],
        ["./a.out"],
    ):
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # The leak checker needs ptrace.
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    return int(done.stdout)


def test_a_handler_may_arrive_before_any_access(tmp_path):
    assert cases_run(tmp_path, "interrupts.c", "-O1", only_the_driver=["-fsanitize=thread"]) > 200_000


@pytest.mark.parametrize("options", [("-O2",), ("-O0", "-DBWGMMA_CACHE_LINE=256"), SANITISED], ids=" ".join)
def test_a_write_back_cache_loses_no_store(tmp_path, options):
    assert cases_run(tmp_path, "cache.c", *options) >= 17


def test_its_state_fills_whole_cache_lines(tmp_path):
    for name, text in driver_files().items():
        (tmp_path / name).write_text(text)
    subprocess.run(["gcc", "-fdata-sections", "-c", "bwgmma_driver.c"], cwd=tmp_path, check=True)
    with (tmp_path / "bwgmma_driver.o").open("rb") as file:
        variables = {each.name: each for each in ELFFile(file).iter_sections() if each.name.startswith(".bss.")}
    assert variables.keys() == {".bss.state", ".bss.bwgmma_hooks"}  # The driver only reads the hooks.
    assert variables[".bss.state"]["sh_addralign"] == variables[".bss.state"]["sh_size"] == 128


def test_addresses_beyond_the_tiles_reach_and_jobs_that_others_started(tmp_path):
    assert cases_run(tmp_path, "addresses.c", *SANITISED) > 5_000
