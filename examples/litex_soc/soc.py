"""A SoC of LiteX's own parts around the tile: VexRiscv with its caches, a Wishbone bus, and LiteDRAM with DDR3."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from litedram.frontend.dma import LiteDRAMDMAReader
from litedram.modules import MT41K128M16
from litedram.phy.model import SDRAMPHYModel
from litex.build.generic_platform import Pins, Subsignal
from litex.build.io import CRG
from litex.build.sim import SimPlatform
from litex.build.sim.platform import SimFinish
from litex.soc.integration.soc_core import SoCCore
from migen import Display, If

from bwgmma import TileConfig
from bwgmma.litex import add_tile

CLOCK_HZ = 100_000_000
ROM_BYTES = 32 << 10
SERIAL = [
    Subsignal(f"{side}_{name}", Pins(bits))
    for side in ("source", "sink")
    for name, bits in (("valid", 1), ("ready", 1), ("data", 8))
]


@dataclass(frozen=True)
class Widths:
    """In bits. The defaults are LiteX's usual bus, and the one DDR3 chip of an Arty A7."""

    bus: int = 32
    ddr3: int = 16


def make_soc(config: TileConfig, widths: Widths, rom: bytes = b"", sdram: bytes = b"") -> Any:
    """With these first contents of its two memories. The CPU starts in the ROM, which holds no BIOS."""
    platform: Any = SimPlatform("SIM", [("sys_clk", 0, Pins(1)), ("serial", 0, *SERIAL)])
    soc: Any = SoCCore(
        platform,
        CLOCK_HZ,
        bus_data_width=widths.bus,
        cpu_type="vexriscv",
        cpu_variant="standard",
        integrated_rom_size=ROM_BYTES,
        integrated_rom_init=_words(rom.ljust(ROM_BYTES, b"\0"), widths.bus),
        uart_name="sim",
        integrated_sram_size=0,
        with_timer=False,
    )
    soc.crg = CRG(platform.request("sys_clk"))

    # 16 bits at 800 MT/s are one beat of the tile's bus a cycle at best.
    chip = MT41K128M16(CLOCK_HZ, "1:4")
    soc.sdrphy = SDRAMPHYModel(chip, data_width=widths.ddr3, clk_freq=CLOCK_HZ, init=_words(sdram, 32))
    # `add_tile` refuses LiteX's L2 cache, which writes back: the tile's port would pass it by.
    soc.add_sdram("sdram", phy=soc.sdrphy, module=chip, l2_cache_size=0)
    add_tile(soc, config)

    # For the simulation alone. The UART would take millions of cycles to print a result, so a DMA reader does.
    soc.dump = LiteDRAMDMAReader(soc.sdram.crossbar.get_port(), with_csr=True)
    soc.comb += [soc.dump.source.ready.eq(1), platform.trace.eq(0)]
    soc.sync += If(soc.dump.source.valid, Display("dump %x", soc.dump.source.data))
    soc.sim = SimFinish()
    return soc


def _words(data: bytes, bits: int) -> list[int]:
    return np.frombuffer(data, f"<u{bits // 8}").tolist()
