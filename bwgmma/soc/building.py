"""A board's SoC, from its description to a bitstream with the firmware in its ROM."""

from typing import NamedTuple

from bwgmma.soc.boards import Board
from bwgmma.soc.design import board_soc, quietly
from bwgmma.soc.firmware import ELF, build_firmware
from bwgmma.soc.gateware import TOP, gateware_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import fpga, process
from bwgmma.tb.toolchain.bitstream import bitstream_of, require_timing
from bwgmma.tb.toolchain.cache import temporary_folder
from bwgmma.tb.toolchain.ecp5_synthesis import synthesise

APART = ("VexRiscv", "bwgmma_tile")  # Their buses end in registers, or nearly.
PLL_MARGIN = 0.01  # By which LiteX lets a PLL miss its frequency.


class Built(NamedTuple):
    bitstream: bytes
    executable: bytes  # The firmware, with its symbols.
    rom_bytes: int
    system_clock: fpga.Clock
    routing: fpga.Routing


def build_board(board: Board, seed: int) -> Built:
    """Raises `ToolError` unless every clock meets its constraint. What can fail soon comes before the long steps."""
    process.notice(f"generating the SoC for {board.name}, at {board.mhz:g} MHz")
    with quietly():
        soc = board_soc(board)
        gateware = gateware_of(soc)

    process.notice("compiling the firmware")
    with temporary_folder() as folder:
        rom = build_firmware(soc, folder)
        executable = (folder / ELF).read_bytes()

    netlist = synthesise(TOP, gateware.files, board.mhz, APART)
    routing = fpga.route(netlist, gateware.device, board.mhz, seed, gateware.pins)
    system_clock = _system_clock(routing, board)
    try:
        require_timing(routing)
    except ToolError as error:
        raise ToolError(f"{error}. Try another --seed, or a lower --mhz") from None

    process.notice("packing the bitstream")
    return Built(bitstream_of(routing, gateware.rom, rom), executable, len(rom), system_clock, routing)


def _system_clock(routing: fpga.Routing, board: Board) -> fpga.Clock:
    """nextpnr works its constraint out from the oscillator's and the PLL, so that is the frequency as built.

    The clock's net gets any one of its many names, so it is known by that frequency.
    """
    clocks = [clock for clock in routing.clocks.values() if abs(clock.constraint / board.mhz - 1) <= PLL_MARGIN]
    if not clocks:
        raise ToolError(f"nextpnr has timed no system clock of {board.mhz:g} MHz; see {routing.log}")
    return min(clocks, key=lambda clock: clock.achieved)
