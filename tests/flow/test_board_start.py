"""The very ROM of a board's bitstream, on an emulated CPU. A model of the PHY's registers lets it train the DDR3."""

import itertools
import re
from collections import defaultdict

import pytest
import unicorn

from bwgmma.soc.boards import board_of
from bwgmma.soc.design import board_soc, quietly
from bwgmma.soc.firmware import build_firmware, headers_of
from bwgmma.soc.gateware import gateware_of

BITSLIPS, DELAYS = 4, 8
WINDOWS = [(2, range(1, 6)), (1, range(3, 8)), (3, range(3)), (0, range(2, 5))]  # Each lane's bitslip and delays.


class Registers:
    """A byte lane reads back what was written only while its bitslip and its delay are in its window."""

    def __init__(self, headers):
        found = re.findall(r"#define CSR_(\w+)_ADDR \(CSR_BASE \+ (\w+)L\)", headers["generated/csr.h"])
        self.names = {int(offset, 16): name.lower() for name, offset in found}
        self.lanes = range(int(re.search(r"SDRAM_PHY_MODULES (\d+)", headers["generated/sdram_phy.h"])[1]))
        self.words, self.log = defaultdict(int), bytearray()
        self.bitslips, self.delays = [0] * len(self.lanes), [0] * len(self.lanes)

    def register_at(self, offset):
        start = max(each for each in self.names if each <= offset)
        return self.names[start], offset - start

    def works(self, lane):
        bitslip, delays = WINDOWS[lane]
        return self.bitslips[lane] == bitslip and self.delays[lane] in delays

    def read(self, _cpu, offset, _size, _data):
        name, within = self.register_at(offset)
        if name.endswith("rddata"):
            noise = bytes(0 if self.works(byte % len(self.lanes)) else 0x5A for byte in range(4))
            return self.words[name.replace("rddata", "wrdata"), within] ^ int.from_bytes(noise, "little")
        if name == "ddrphy_burstdet_seen":
            return sum(self.works(lane) << lane for lane in self.lanes)
        return 1 if name == "uart_rxempty" else self.words[name, within]

    def write(self, cpu, offset, _size, value, _data):
        name, within = self.register_at(offset)
        self.words[name, within] = value
        for lane in (lane for lane in self.lanes if self.words["ddrphy_dly_sel", 0] >> lane & 1):
            match name.removeprefix("ddrphy_rdly_dq_"):
                case "rst":
                    self.delays[lane] = 0
                case "inc":
                    self.delays[lane] = (self.delays[lane] + 1) % DELAYS
                case "bitslip_rst":
                    self.bitslips[lane] = 0
                case "bitslip":
                    self.bitslips[lane] = (self.bitslips[lane] + 1) % BITSLIPS
        if name == "uart_rxtx":
            self.log.append(value & 0xFF)
        if self.log.endswith(b"Ready\r\n"):
            cpu.emu_stop()


def started(soc, rom):
    cpu, registers = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32), Registers(headers_of(soc))
    regions = soc.bus.regions
    for name in ("rom", "sram", "main_ram"):
        cpu.mem_map(regions[name].origin, regions[name].size)
    cpu.mem_write(0, rom)
    cpu.mmio_map(regions["csr"].origin, regions["csr"].size, registers.read, None, registers.write, None)
    cycles = itertools.count(step=1000)  # All that the start reads of the tile.
    cpu.mmio_map(regions["bwgmma"].origin, regions["bwgmma"].size, lambda *_: next(cycles), None, None, None)
    cpu.hook_add(unicorn.UC_HOOK_INTR, lambda *_: None)  # VexRiscv's own instruction that flushes its cache.
    cpu.emu_start(0, regions["rom"].size, timeout=120 * unicorn.UC_SECOND_SCALE)
    return registers


@pytest.mark.parametrize(("name", "lanes"), [("ecpix5", 2), pytest.param("trellisboard", 4, marks=pytest.mark.slow)])
def test_the_rom_trains_each_byte_lane_to_the_middle_of_its_window(name, lanes, tmp_path):
    with quietly():
        gateware_of(soc := board_soc(board_of(name)))
    registers = started(soc, build_firmware(soc, tmp_path))

    wanted = [(bitslip, delays[len(delays) // 2]) for bitslip, delays in WINDOWS[:lanes]]
    assert list(zip(registers.bitslips, registers.delays, strict=True)) == wanted
    assert registers.words["sdram_dfii_control", 0] & 1  # The controller has the chip again.
    log = registers.log.decode("latin-1")
    assert [tuple(map(int, each)) for each in re.findall(r"best: m\d, b(\d+) delays: (\d+)\+-", log)] == wanted
    assert log.endswith("The memory works. Ready\r\n")
