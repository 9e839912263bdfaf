"""A SoC of LiteX's own parts around the tile: VexRiscv with its caches, a Wishbone bus, and LiteDRAM with DDR3."""

from typing import Any, NamedTuple

from litedram.core.controller import ControllerSettings
from litedram.modules import MT41K128M16
from litedram.phy.model import SDRAMPHYModel
from litex.build.generic_platform import Pins
from litex.build.io import CRG
from litex.build.sim import SimPlatform
from litex.build.sim.platform import SimFinish
from litex.soc.integration.soc_core import SoCCore

from bwgmma.litex import add_tile
from bwgmma.model.tile.config import TileConfig

CLOCK_HZ = 100_000_000
ROM_BYTES = 128 << 10


class Widths(NamedTuple):
    """In bits. The defaults are LiteX's usual bus, and the one DDR3 chip of an Arty A7."""

    bus: int = 32
    ddr3: int = 16


def make_soc(config: TileConfig, widths: Widths) -> Any:
    """For simulation. The CPU starts in the ROM, which is empty, and a write to the first CSR ends the run."""
    platform: Any = SimPlatform("SIM", [("sys_clk", 0, Pins(1))])
    soc: Any = SoCCore(
        platform,
        CLOCK_HZ,
        bus_data_width=widths.bus,
        cpu_type="vexriscv",
        cpu_variant="standard",
        integrated_rom_size=ROM_BYTES,
        integrated_sram_size=0,
        with_ctrl=False,
        with_timer=False,
        with_uart=False,
    )
    soc.crg = CRG(platform.request("sys_clk"))
    soc.sim = SimFinish()
    soc.csr.add("sim", 0)

    # 16 bits at 800 MT/s are one beat of the tile's bus a cycle at best.
    chip = MT41K128M16(CLOCK_HZ, "1:4")
    soc.sdrphy = SDRAMPHYModel(chip, data_width=widths.ddr3, clk_freq=CLOCK_HZ)
    # Deep queues hide the opening of a row, and refreshes in fours close the rows less often.
    settings = ControllerSettings(cmd_buffer_depth=16, refresh_postponing=4)
    soc.add_sdram("sdram", phy=soc.sdrphy, module=chip, l2_cache_size=0, controller_settings=settings)
    add_tile(soc, config)
    return soc
