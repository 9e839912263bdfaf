"""The tile as a core for LiteX. This package needs the extra `litex`."""

from pathlib import Path
from typing import Any

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import FRAGMENT, SMEM_BASE
from bwgmma.model.tile.registers import OFFSET_BITS
from bwgmma.rtl.export.design import Design
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import cached, digest

try:
    from litex.gen import LiteXModule
    from litex.soc.integration.soc import SoCRegion
    from litex.soc.interconnect import wishbone
    from litex.soc.interconnect.axi import AXIInterface, AXILiteInterface, Wishbone2AXILite
    from litex.soc.interconnect.csr_eventmanager import EventManager, EventSourceLevel
    from migen import ClockSignal, Constant, Instance, ResetSignal, Signal

    from bwgmma.litex.sdram import SdramBridge
except ModuleNotFoundError as error:
    hint = f"bwgmma.litex needs {error.name}, which the extra `litex` has: {process.install_command('litex')}"
    raise ModuleNotFoundError(hint, name=error.name) from None

REGION_BYTES = 1 << OFFSET_BITS
CHANNELS = ("aw", "ar", "w", "b", "r")


class Tile(LiteXModule):
    """The tile in the clock domain `sys`, with its buses `s_axil` and `m_axi`, and `irq` as an event.

    Its instruction port is tied off, so the CPU reaches it through the driver or the register window.
    """

    specials: Any
    submodules: Any

    def __init__(self, platform: Any, config: TileConfig = TileConfig()) -> None:  # noqa: B008
        design = design_of(config)
        self.s_axil = AXILiteInterface(data_width=32, address_width=32)
        self.m_axi = AXIInterface(data_width=8 * FRAGMENT, address_width=32, id_width=1)
        self.ev = EventManager()
        self.ev.irq_line = EventSourceLevel(name="irq", description="A fault is recorded, or a job has ended.")
        self.ev.finalize()

        ports = {"i_clk": ClockSignal("sys"), "i_rst": ResetSignal("sys")}
        for name, bits in design.inputs.items():
            ports[f"i_{name}"] = self._on_bus(name, Constant(int(name == "o_ready"), bits))
        for name, bits in design.outputs.items():
            ports[f"o_{name}"] = self._on_bus(name, Signal(bits, name=f"tile_{name}"))
        ports["o_irq"] = self.ev.irq_line.trigger
        self.specials += Instance(design.top, **ports)
        platform.add_source(str(_file_of(design)))

    def _on_bus(self, port: str, otherwise: Any) -> Any:
        """LiteX's signal for a port such as `m_axi_awaddr`."""
        for prefix, bus in (("s_axil_", self.s_axil), ("m_axi_", self.m_axi)):
            for channel in CHANNELS:
                if port.startswith(prefix + channel):
                    return getattr(getattr(bus, channel), port.removeprefix(prefix + channel))
        return otherwise


def add_tile(
    soc: Any,
    config: TileConfig = TileConfig(),  # noqa: B008
    *,
    name: str = "bwgmma",
    origin: int = SMEM_BASE,
) -> Tile:
    """Puts a tile on the SoC's bus at `origin`, and gives it an interrupt and ports of its own into LiteDRAM.

    Call it after `add_sdram(..., l2_cache_size=0)`. The tile reaches `main_ram` alone: any other address is the fault
    `BUS`. With the default name, LiteX's `mem.h` defines the `BWGMMA_BASE` that the driver takes.
    """
    _check_memory(soc)
    if origin % REGION_BYTES:
        raise ValueError(f"the tile decodes {OFFSET_BITS} bits, so its origin must be a multiple of {REGION_BYTES:#x}")
    tile, sdram = Tile(soc.platform, config), soc.bus.regions["main_ram"]
    tile.bridge = SdramBridge(tile.m_axi, soc.sdram.crossbar, sdram.origin, sdram.size)
    soc.add_module(name=name, module=tile)
    soc.bus.add_slave(name, _slave_for(soc.bus, tile), SoCRegion(origin=origin, size=REGION_BYTES, cached=False))
    if soc.irq.enabled:
        soc.irq.add(name, use_loc_if_exists=True)
    return tile


def _check_memory(soc: Any) -> None:
    """The CPU and the tile must see the same bytes in the SDRAM."""
    if not hasattr(soc, "sdram") or "main_ram" not in soc.bus.regions:
        raise ValueError("the SoC has no LiteDRAM: call add_sdram first, or make a Tile and connect its m_axi yourself")
    if hasattr(soc, "l2_cache"):
        raise ValueError(
            "the SoC has LiteX's L2 cache, which writes back, so the CPU and the tile would read stale data: "
            "give add_sdram l2_cache_size=0 (--l2-size 0 for a board's target)"
        )
    if soc.cpu.endianness != "little":
        raise ValueError(f"the tile is little-endian, and the CPU {soc.cpu.name} is not")
    if (start := soc.bus.regions["main_ram"].origin) >= SMEM_BASE:
        raise ValueError(f"the tile reaches only addresses below {SMEM_BASE:#x}, and `main_ram` starts at {start:#x}")


def _slave_for(bus: Any, tile: Tile) -> Any:
    """What the SoC's bus connects to, in order to reach `s_axil`."""
    if bus.data_width == tile.s_axil.data_width:
        return tile.s_axil
    # LiteX's AXI-Lite converter reads a register's neighbour too, and fails the whole read if that cannot be read.
    # Its Wishbone converter does not.
    narrow = wishbone.Interface(data_width=tile.s_axil.data_width, address_width=32, addressing="word")
    tile.submodules += Wishbone2AXILite(narrow, tile.s_axil)
    return narrow


def _file_of(design: Design) -> Path:
    """LiteX wants a file that outlives the script, for the vendor's tools."""
    name = f"{design.top}.v"
    return cached(f"verilog/file-{digest(design.text)}", lambda folder: (folder / name).write_text(design.text)) / name
