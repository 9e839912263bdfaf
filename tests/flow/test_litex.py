"""The tile as a LiteX core, and the example SoC. Only the slow test simulates that."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
from litedram.modules import MT41K128M16
from litedram.phy.model import SDRAMPHYModel
from litex.build.sim import SimPlatform
from litex.soc.integration.soc_core import SoCMini

from bwgmma.litex import add_tile
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools
from tests.support.paths import ROOT
from tests.support.tiles import DEFAULT

EXAMPLE = ROOT / "examples" / "litex_soc"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("run")


def test_the_soc_and_its_firmware_build_and_both_buses_are_connected(example, tmp_path):
    a = np.ones((16, 16), "float8_e4m3fn")
    soc = example.prepare(a, a, False, DEFAULT, example.Widths(), tmp_path)
    assert soc.bus.regions["bwgmma"].origin == 0xFF00_0000 and "bwgmma" in soc.irq.locs
    [instance] = re.findall(r"^bwgmma_tile bwgmma_tile\((.*?)^\);", (tmp_path / "sim.v").read_text(), re.M | re.S)
    connected, tile = dict(re.findall(r"\.(\w+) *\((.*)\)", instance)), design_of(DEFAULT)
    assert connected.keys() == {"clk", "rst", *tile.inputs, *tile.outputs}
    tied = {name for name, signal in connected.items() if "'d" in signal}
    assert tied == {name for name in tile.inputs if "axi" not in name} and connected["o_ready"] == "1'd1"
    files = [path for path, *_ in soc.platform.sources if path.endswith(".v")]
    tool = tools.find(tools.ICARUS)
    command = [tool.path, "-g2012", "-Wportbind", "-Wimplicit", "-tnull", "-s", "sim", *files]
    assert process.run(command, cwd=tmp_path, env=tool.environment()).strip() == ""


def test_a_soc_that_cannot_take_the_tile_is_refused(example):
    with pytest.raises(ValueError, match="no LiteDRAM"):
        add_tile(SoCMini(SimPlatform("SIM", []), 10**8))
    with pytest.raises(ValueError, match="a multiple of 0x1000000"):
        add_tile(example.make_soc(DEFAULT, example.Widths()), name="second", origin=0x8020_0000)


def test_a_soc_whose_cpu_would_see_other_bytes_than_the_tile_is_refused():
    def soc_with_sdram(**options):
        soc, chip = SoCMini(SimPlatform("SIM", []), 10**8), MT41K128M16(10**8, "1:4")
        soc.sdrphy = SDRAMPHYModel(chip, data_width=16, clk_freq=10**8)
        soc.add_sdram("sdram", phy=soc.sdrphy, module=chip, **{"origin": 0x4000_0000} | options)
        return soc

    with pytest.raises(ValueError, match=r"L2 cache.*l2_cache_size=0"):
        add_tile(soc_with_sdram())  # LiteX's default.
    with pytest.raises(ValueError, match="no LiteDRAM"):
        add_tile(soc_with_sdram(with_soc_interconnect=False))
    soc = soc_with_sdram(l2_cache_size=0)
    soc.cpu.endianness = "big"
    with pytest.raises(ValueError, match="little-endian"):
        add_tile(soc)


def test_the_example_accepts_only_the_right_bits(example):
    wanted = np.float32([[1, 2, 3, 4]])
    printed = (
        "last 40800000\noutside 00000007\nstatus 00000000\ncycles 00000100\ndump 4080000040400000400000003f800000\n"
    )
    assert example.cycles_of(printed, wanted) == 256
    for right, wrong, cause in [
        ("3f800000", "3f800001", "1 of the 4 results"),
        ("last 40800000", "last 00000000", "stale"),
        ("status 00000000", "status 00000007", "fault 7"),
        ("outside 00000007", "outside 00000000", "not the fault BUS"),
        ("cycles", "", "ended before"),
        ("dump", "", "ended before"),
    ]:
        with pytest.raises(ToolError, match=cause):
            example.cycles_of(printed.replace(right, wrong), wanted)


def test_without_litex_the_import_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "bwgmma.litex")
    monkeypatch.setitem(sys.modules, "migen", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs migen.* -m pip install .*\[litex\]"):
        importlib.import_module("bwgmma.litex")


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(), ("--bus-bits", "64", "--ddr3-bits", "32")], ids=["usual", "wide"])
def test_the_example_runs_in_litexs_simulator(widths):
    command = [sys.executable, EXAMPLE / "run.py", "--shape", "77", "208", "144", *widths]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert "all 16,016 results have the golden model's bits" in printed.stdout, printed.stderr
