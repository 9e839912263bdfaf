"""The C driver compiled for this machine, against mock registers: interrupts, caches and 64-bit pointers."""

import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from bwgmma.firmware.driver import driver_files
from tests.support.driver import needs_gcc, printed_on_the_host

UNDEFINED = ("-fsanitize=undefined", "-fno-sanitize-recover=all")
SANITISED = ("-fsanitize=address", *UNDEFINED)

pytestmark = needs_gcc


def cases_run(folder, program, *options, **more):
    """Each program checks for itself, and prints how many cases it ran."""
    return int(printed_on_the_host(folder, program, *options, **more))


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


def test_the_short_way_of_a_gemm_does_what_the_general_one_would(tmp_path):
    assert cases_run(tmp_path, "usual.c", *UNDEFINED) > 2_000
