"""The tile as a LiteX core, and the simulated SoC."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
from litedram.modules import MT41K128M16
from litedram.phy.model import SDRAMPHYModel
from litex.build.sim import SimPlatform
from litex.soc.integration import export
from litex.soc.integration.soc_core import SoCMini

from benchmarks import c_jobs, ddr3
from bwgmma.litex import add_tile
from bwgmma.model.tile.isa import INSTRUCTIONS
from bwgmma.soc.design import Widths, make_soc
from bwgmma.soc.simulation import Outcome, describe, run_program
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools
from tests.support.paths import ROOT
from tests.support.tiles import DEFAULT

EXAMPLE = ROOT / "examples" / "litex_gemm"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("run")


def test_both_buses_are_connected(tmp_path):
    soc, sources = make_soc(DEFAULT, Widths()), describe(DEFAULT, Widths()).files
    assert "#define BWGMMA_BASE 0xff000000" in export.get_mem_header(soc.bus.regions) and "bwgmma" in soc.irq.locs
    [instance] = re.findall(r"^bwgmma_tile bwgmma_tile\((.*?)^\);", sources["soc.v"], re.M | re.S)
    connected, tile = dict(re.findall(r"\.(\w+) *\((.*)\)", instance)), design_of(DEFAULT)
    assert connected.keys() == {"clk", "rst", *tile.inputs, *tile.outputs}
    tied = {name for name, signal in connected.items() if "'d" in signal}
    assert tied == {name for name in tile.inputs if "axi" not in name} and connected["o_ready"] == "1'd1"
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    files = [*sources, *(path for path, *_ in soc.platform.sources)]
    tool = tools.find(tools.ICARUS)
    command = [tool.path, "-g2012", "-Wportbind", "-Wimplicit", "-tnull", "-s", "soc", *files]
    assert process.run(command, cwd=tmp_path, env=tool.environment()).strip() == ""


def test_a_soc_that_cannot_take_the_tile_is_refused():
    with pytest.raises(ValueError, match="no LiteDRAM"):
        add_tile(SoCMini(SimPlatform("SIM", []), 10**8))
    with pytest.raises(ValueError, match="a multiple of 0x1000000"):
        add_tile(make_soc(DEFAULT, Widths()), name="second", origin=0x8020_0000)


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

    def cycles_of(status=0, d=wanted, last_word=0x4080_0000, outside=7):
        dumps = {"d": d.tobytes(), "report": np.uint32([256, last_word, outside]).tobytes()}
        return example.cycles_of(Outcome(status, dumps, []), wanted)

    assert cycles_of() == 256
    for wrong, cause in [
        ({"d": np.float32([1, 2, 3.0000002, 4])}, "1 of the 4 results"),
        ({"last_word": 0}, "stale"),
        ({"status": 7}, "fault 7"),
        ({"outside": 0}, "not the fault BUS"),
    ]:
        with pytest.raises(ToolError, match=cause):
            cycles_of(**wrong)


def test_without_litex_the_import_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "bwgmma.litex")
    monkeypatch.setitem(sys.modules, "migen", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs migen.* -m pip install .*\[litex\]"):
        importlib.import_module("bwgmma.litex")


def run_c(folder, text, **options):
    (source := folder / "program.c").write_text(f'#include "bwgmma.h"\n{text}\n')
    return run_program([source], **options)


def test_a_program_ends_with_its_status_or_with_a_cause(tmp_path):
    outcome = run_c(tmp_path, "int x = 7, y; int main(void) { y = x * x; return -3; }", dump=["y"])
    assert outcome == (-3, {"y": bytes([49, 0, 0, 0])}, [])
    with pytest.raises(ToolError, match="with mcause 2"):
        run_c(tmp_path, 'int main(void) { __asm__(".word 0"); }')
    with pytest.raises(ToolError, match="has not ended after 2000 cycles"):
        run_c(tmp_path, 'int main(void) { for (;;) __asm__(""); }', limit=2000)
    with pytest.raises(ValueError, match="does not fit the SoC's SDRAM"):
        run_c(tmp_path, "volatile char x[256 << 20]; int main(void) { return x[9]; }")


# With the strides at 0 the tile stays in one row of one bank, for 6,144 beats. The CPU stores into the same row.
ONE_BANK = """
#define REG(name) BWGMMA_REGISTER(BWGMMA_REG_##name)
volatile uint32_t row[512] __attribute__((aligned(2048)));
uint32_t report[2];
int main(void) {
    REG(RS1) = 0, REG(RS2_0) = BWGMMA_ADDRESS(row), REG(RD) = BWGMMA_SHAPE(128, 256);
    for (int n = 0; n < 3; n++) REG(INSTRUCTION) = COPY;
    uint32_t longest = 0, stores = 0;
    for (; REG(STATUS) & 1; stores++) {
        uint32_t start = REG(CYCLES);
        row[511] = start;
        uint32_t wait = REG(CYCLES) - start;
        longest = wait > longest ? wait : longest;
    }
    report[0] = longest, report[1] = stores;
    return 0;
}"""


@pytest.mark.parametrize("copy", ["copy_in", "copy_out"])
def test_neither_the_cpu_nor_the_tile_starves_in_one_bank(tmp_path, copy):
    outcome = run_c(tmp_path, ONE_BANK, dump=["report"], defines=[f"COPY={INSTRUCTIONS[copy].bits}u"])
    longest, stores = np.frombuffer(outcome.dumps["report"], "<u4")
    assert longest < 300 and stores > 50  # A refresh takes half of those cycles.
    assert 6144 < sum(outcome.busy) < 1.6 * 6144


@pytest.mark.parametrize("shape", [(1, 384, 512), (16, 4096, 16)], ids=["reads", "writes to one bank"])
def test_the_memory_ddr3_takes_the_cycles_of_the_soc(shape):
    real, modelled = ddr3.cycles_of_the_tile(c_jobs.gemm(*shape))
    assert modelled == pytest.approx(real, rel=ddr3.TOLERANCE)


WIDE = pytest.param(("--bus-bits", "64", "--ddr3-bits", "32"), marks=pytest.mark.slow)


@pytest.mark.parametrize("widths", [(), WIDE], ids=["usual", "wide"])
def test_the_example_runs_on_the_soc(widths):
    command = [sys.executable, EXAMPLE / "run.py", "--shape", "77", "208", "144", *widths]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert "all 16,016 results have the golden model's bits" in printed.stdout, printed.stderr
