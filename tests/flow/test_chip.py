"""What changes on the way to a chip: macros take the RAMs' places, clocks are gated, and timing is constrained."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bwgmma.rtl.export.structure import Structure
from bwgmma.tb.benches import tile
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain import process, tools
from tests.support.paths import STORED
from tests.support.tiles import DEFAULT, SMALL

# As harsh as the manual allows. It is made of slices, stores words upside down, gives rubbish for a word that is
# being written, and with one port forgets its output at a write.
WRAPPER = """
  wire [{address}:0] read_at = {read_address}, write_at = {write_address};
  wire writes = |write_enable;
  genvar n;
  for (n = 0; n < {enables}; n = n + 1) begin : slice
    reg [{part}-1:0] cells [0:2**({address}+1)-1];
    reg [{part}-1:0] sensed;
    assign read_data[n*{part} +: {part}] = ~sensed;
    always @(posedge clk) begin
      if (write_enable[n]) cells[~write_at] <= ~write_data[n*{part} +: {part}];
      if (writes && read_at == write_at && (read_enable || {ports} == 1)) sensed <= {rubbish};
      else if (read_enable) sensed <= cells[~read_at];
    end
  end
endmodule
"""


def with_wrappers(design, rubbish):
    structure, text = Structure(design.text, design.top), design.text
    for ram in structure.rams:
        addresses = {f"{x}_address": f"{x}_address" if ram.ports > 1 else "address" for x in ("read", "write")}
        sizes = {"address": (ram.words - 1).bit_length() - 1, "part": ram.width // ram.write_enables}
        body = WRAPPER.format(**addresses, **sizes, enables=ram.write_enables, ports=ram.ports, rubbish=rubbish)
        head = structure.header(ram.module).removesuffix("endmodule\n")
        text = text.replace(structure.modules[ram.module], head.replace("input write_e", "input [0:0] write_e") + body)
    return dataclasses.replace(design, text=text)


@pytest.mark.parametrize(
    ("config", "simulator", "length"),
    [
        pytest.param(SMALL, "verilator", 4000, id="verilator"),
        pytest.param(tile.TINY, "icarus", 40, id="icarus"),
        pytest.param(DEFAULT, "verilator", 30_000, id="default", marks=pytest.mark.slow),
    ],
)
def test_clock_gates_and_other_rams_change_neither_bits_nor_cycles(config, simulator, length):
    plain = Run("tile", simulator, seed=5)
    tile.check_programs(plain, config, length, cocotb=False)
    rubbish = "'bx" if simulator == "icarus" else "sensed + 1'b1"
    changed = Run("tile", simulator, seed=5, design_of=lambda each: with_wrappers(design_of(each), rubbish))
    tile.check_programs(changed, dataclasses.replace(config, clock_gates=True), length, cocotb=False)
    assert plain.passed and changed.passed, plain.failures + changed.failures
    assert changed.cycles == plain.cycles


GATE_BENCH = """
module bench;
  reg clk = 0, enable = 0, scan_enable = 0;
  wire gated;
  integer n;
  bwgmma_tile_clock_gate gate(.clk(clk), .rst(1'b0), .enable(enable), .scan_enable(scan_enable), .gated(gated));
  initial for (n = 0; n < 16; n = n + 1) begin
    #1 {scan_enable, enable} = n[1:0];
    #1 clk = 1;
    #1 $write("%b", gated); {scan_enable, enable} = n[3:2];
    #1 $write("%b", gated); clk = 0;
    #1 $write("%b", gated);
  end
endmodule
"""


def test_one_gate_module_serves_each_engine_and_cuts_no_pulse(tmp_path):
    design = design_of(dataclasses.replace(SMALL, clock_gates=True))
    structure, icarus = Structure(design.text, design.top), tools.find(tools.ICARUS)
    [gate] = structure.clock_gates
    gated = {name for name, module in structure.instances[design.top].items() if module == gate}
    assert gated == {
        f"{x}_gate" for x in ("array", "load", "store", "softmax", "vector", "scalar", "memories", "dispatch")
    }
    assert "scan_enable" in design.inputs and "scan_enable" not in design_of(SMALL).inputs
    (tmp_path / "bench.v").write_text(structure.modules[gate] + GATE_BENCH)
    process.run([icarus.path, "-o", "bench", "bench.v"], cwd=tmp_path, env=icarus.environment())
    assert process.run([icarus.path.with_name("vvp"), "bench"], cwd=tmp_path).strip() == ("000" + "110" * 3) * 4


def test_the_tile_lists_at_most_twenty_deep_rams():
    design = design_of(DEFAULT)
    listed = re.findall(
        r"^// RAM ([\w ]+): (\d+) of (\d+) words x (\d+) bits, (one|a read) port", design.text, re.MULTILINE
    )
    rams = {
        role: (int(count), int(count) * int(words) * int(bits) // 8, ports)
        for role, count, words, bits, ports in listed
    }
    assert rams["tmem bank"] == (8, DEFAULT.tmem_bytes, "a read") and rams["smem bank"] == (
        4,
        DEFAULT.smem_bytes,
        "one",
    )
    assert sum(count for count, *_ in rams.values()) <= 20


def test_the_command_lists_the_rams_too(command):
    command("verilog", "softmax", "--lanes", 1, "--max-row", 64)
    assert re.search(r"RAM scores queue: 1 of \d+ words x 33 bits, a read port and a write port", command.err)


def test_a_register_shows_its_enable_and_its_reset(command):
    command("verilog", "convert", "--lanes", 1, "--no-generator")
    text = Path("bwgmma_convert.v").read_text()
    assert re.search(r"if \(rst\) (valid\w*) <= 1'h0;\n +else if \(\w+\) \1 <= ", text)
    assert all(re.match(r"\s*if \(", each) for each in text.split("always @(posedge clk)")[1:])


@pytest.mark.skipif(not shutil.which("sta"), reason="OpenSTA is not installed")
@pytest.mark.parametrize("options", [(), ("--axi-stream",)])
def test_the_constraints_cover_every_port(command, options):
    command("verilog", "convert", "--lanes", 1, "--no-generator", *options)
    yosys, library = tools.find(tools.YOSYS), shutil.copy(STORED / "tiny.lib", "cells.lib")
    mapping = f"synth -flatten -top bwgmma_convert; dfflibmap -liberty {library}; abc -liberty {library}"
    script = f"read_verilog bwgmma_convert.v; {mapping}; splitnets; opt_clean -purge; write_verilog -noattr gates.v"
    process.run([yosys.path, "-q", "-p", script], env=yosys.environment())

    def complaints(constraints):
        steps = [f"read_liberty {library}", "read_verilog gates.v", "link_design bwgmma_convert", constraints]
        Path("check.tcl").write_text("\n".join([*steps, "check_setup -no_input_delay -no_output_delay -no_clock", ""]))
        command = ["sta", "-no_splash", "-no_init", "-exit", "check.tcl"]
        return re.findall(
            "Warning.*|Error.*", subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        )

    assert complaints("") and not complaints("read_sdc bwgmma_convert.sdc")
