"""`bwgmma board`. A whole SoC takes long to route, so a tiny design goes through the real tools in its place."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bwgmma.model.timing.ddr3 import BOARD_FIGURES
from bwgmma.soc import building
from bwgmma.soc.boards import BUILT_IN, board_of
from bwgmma.soc.design import board_soc, quietly
from bwgmma.soc.gateware import Gateware, gateware_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import fpga
from bwgmma.tb.toolchain.bitstream import bitstream_of, words_of
from bwgmma.tb.toolchain.cache import digest
from bwgmma.tb.toolchain.ecp5_synthesis import synthesise

PLACEHOLDER, FIRMWARE = (random.Random(seed).randbytes(4096) for seed in (1, 2))
# The sums take about 12 ns, and the other clock's counter about 3.
TINY = """
module soc(input sys_clk, input other_clk, output reg led, output other_led);
    reg [31:0] rom[0:1023], word, held;
    reg [9:0] address;
    reg [31:0] count;
    initial $readmemh("rom.init", rom);
    wire [31:0] first = held + {held[0+:16], held[16+:16]}, second = first + {first[0+:8], first[8+:24]};
    always @(posedge sys_clk) begin
        address <= address + 1;
        word <= rom[address];
        held <= word ^ (second + {second[0+:24], second[24+:8]});
        led <= ^held;
    end
    always @(posedge other_clk) count <= count + 1;
    assign other_led = count[31];
endmodule
"""
SITES = {"sys_clk": "A9", "other_clk": "P6", "led": "K4", "other_led": "M3"}
RECORD = 'target = "lambdaconcept_ecpix5"\nmhz = 60\nprogrammer = "load"\n'


def tiny(rom=PLACEHOLDER, **constraints):
    pins = [f'LOCATE COMP "{name}" SITE "{site}";' for name, site in SITES.items()]
    pins += [f'FREQUENCY PORT "{name}" {mhz} MHz;' for name, mhz in constraints.items()]
    files = {"soc.v": TINY, "rom.init": "".join(f"{word:08x}\n" for word in words_of(rom))}
    return Gateware(files, "\n".join(pins), ["--25k", "--package", "CABGA256"], rom)


def routed(gateware):
    netlist = synthesise("soc", gateware.files, 40.0, building.APART)
    return fpga.route(netlist, gateware.device, 40.0, 1, gateware.pins)


@pytest.fixture
def build(command, monkeypatch):
    """Returns the command's status, with this design in place of the board's SoC."""

    def build_firmware(soc, folder):
        (folder / building.ELF).write_bytes(b"executable")
        return FIRMWARE

    def build(gateware, mhz):
        monkeypatch.setattr(building, "gateware_of", lambda soc: gateware)
        return command.status("board", "ecpix5", "-o", "my board", "--mhz", mhz, "--json")

    monkeypatch.setattr(building, "board_soc", lambda board: None)
    monkeypatch.setattr(building, "build_firmware", build_firmware)
    return build


def test_a_build_ends_with_a_bitstream_that_holds_the_firmware(command, build):
    assert build(tiny(), 40) == 0, command.err
    report = json.loads(command.out)
    assert report == json.loads(Path("my board/report.json").read_text())
    assert report["mhz"] == 40 < report["max_mhz"] and 100 < report["luts"] < 500 and len(report["clocks"]) == 2
    assert report["load_with"] == "openFPGALoader -b ecpix5 'my board/ecpix5.bit'"
    assert Path(report["firmware"]).read_bytes() == b"executable"
    with_the_firmware_from_the_start = bitstream_of(routed(tiny(FIRMWARE)), FIRMWARE, FIRMWARE)
    assert Path(report["bitstream"]).read_bytes() == with_the_firmware_from_the_start


@pytest.mark.parametrize(
    ("mhz", "constraints", "cause"),
    [
        pytest.param(125, {}, r"sys_clk\S* reaches [\d.]+ MHz of its 125; .* another --seed", marks=pytest.mark.slow),
        (40, {"other_clk": 800}, r"the clock \S*other_clk\S* reaches [\d.]+ MHz of its 800;"),
        pytest.param(50, {"sys_clk": 12, "other_clk": 12}, "no system clock of 50 MHz", marks=pytest.mark.slow),
    ],
    ids=["system clock", "another clock", "another constraint"],
)
def test_a_build_fails_and_writes_nothing_unless_every_clock_meets_its_constraint(
    command, build, mhz, constraints, cause
):
    assert build(tiny(**constraints), mhz) == 1
    assert re.search(cause, command.err) and not command.out and not list(Path().iterdir())


def watch(connections_left):
    watcher = fpga.Watcher(Path("log"))
    for thousands, left in enumerate(connections_left, 1):
        watcher(f"Info: {1000 * thousands:10} |    63103     350294 |  115   824 |{left:10}|       2.33    1007.17|")


def test_a_routing_that_does_not_converge_is_given_up(capsys):
    watch([*[9000] * 150, *[8000] * 150, 0])
    assert "after 200,000 tries, 8,000 connections are left" in capsys.readouterr().err
    with pytest.raises(ToolError, match="does not converge: after 202,000 tries, 600 connections are left"):
        watch([9000, 500, *[600] * 300])


def test_the_watcher_understands_the_real_routers_log(capsys):
    log = routed(tiny()).log
    capsys.readouterr()
    lines, watcher = log.read_text().splitlines(), fpga.Watcher(log)
    for line in lines:
        watcher(line)
    assert re.findall(r"(\w+); see", capsys.readouterr().err) == ["placing", "refining", "routing"]
    assert [found["left"] for line in lines if (found := fpga.ROUTER_REPORT.search(line))][-1] == "0"


def test_a_rom_that_is_not_found_whole_is_an_error():
    with pytest.raises(ToolError, match="has not found all of the ROM"):
        bitstream_of(routed(tiny()), b"\x55" + PLACEHOLDER[1:], FIRMWARE)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (RECORD + "mhz = 70", "mine.toml: Cannot overwrite a value"),
        (RECORD + "clock = 70", "`clock` is not one of a board's keys"),
        (RECORD.replace("mhz = 60", ""), "`mhz` is missing"),
        (RECORD.replace("60", '"60"'), "must be from 40 to 125 MHz, not '60'"),
        (RECORD.replace("lambdaconcept_", "../"), "must name a module"),
        (RECORD.replace("lambdaconcept_", ""), "litex-boards has no target 'ecpix5'"),
        (RECORD + "options = { devise = '85F' }", "no option `devise`, only device, "),
        (RECORD + "options = { device = '12F' }", "refuses {'device': '12F'}"),
        (RECORD.replace("lambdaconcept_ecpix5", "lattice_versa_ecp5"), "lacks an SD card"),
        (RECORD.replace("lambdaconcept_ecpix5", "radiona_ulx3s"), "lacks DDR3 behind an ECP5"),
    ],
)
def test_a_bad_record_is_refused(command, record, cause):
    Path("mine.toml").write_text(record)
    command.refuses("board", "mine.toml", "-o", "out", because=cause)


def test_bad_options_are_refused(command, monkeypatch):
    Path("file").touch()
    command.refuses("board", "arty", "-o", "out", because="neither a board (ecpix5, trellisboard) nor a file")
    command.refuses("board", "ecpix5", "-o", "file", because="file is not a folder")
    command.refuses("board", "ecpix5", "-o", "out", "--mhz", "nan", because="from 40 to 125 MHz")
    command.refuses("board", "ecpix5", "-o", "out", "--seed", -1, because="--seed must be from 0")
    monkeypatch.setitem(sys.modules, "litex_boards", None)
    command.refuses("board", "ecpix5", "-o", "out", because="bwgmma[board]")


def test_a_record_with_a_byte_order_mark_and_windows_lines_is_the_same(tmp_path):
    (path := tmp_path / "ecpix5.toml").write_text(BUILT_IN["ecpix5"].read_text(), "utf-8-sig", newline="\r\n")
    assert board_of(str(path)) == board_of("ecpix5")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), [("ecpix5", 128), ("trellisboard", 256)])
def test_a_boards_soc_has_its_parts_and_the_pace_of_the_memory_board(name, bits):
    with quietly():
        gateware = gateware_of(soc := board_soc(board_of(name)))
    assert {"soc.v", "bwgmma_tile.v", "VexRiscv.v"} <= gateware.files.keys() and "--um5g-85k" in gateware.device
    assert all(word in gateware.pins for word in ("ddram_dq", "sdcard_cmd", "serial_tx", "FREQUENCY"))
    assert soc.sdram.controller.interface.data_width == bits
    timing = soc.sdram.controller.settings.timing
    assert (timing.tCCD, timing.tREFI) == (BOARD_FIGURES.pace, BOARD_FIGURES.refresh_interval)


@pytest.mark.slow
def test_each_run_has_the_same_inputs_for_the_tools_so_that_the_cache_finds_them():
    script = (
        "from bwgmma.soc import boards, design, gateware\n"
        "print(gateware.gateware_of(design.board_soc(boards.board_of('ecpix5'))))"
    )
    first, second = (subprocess.run([sys.executable, "-c", script], capture_output=True, check=True) for _ in range(2))
    assert digest(first.stdout) == digest(second.stdout)
