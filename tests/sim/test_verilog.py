"""How Verilog is generated, named and cached."""

import os
import re
import shlex
from pathlib import Path

import pytest
from amaranth.lib.wiring import In, Out

from bwgmma.backends.tile import FULL_CONVERTER
from bwgmma.cli import builds
from bwgmma.cli.common import Parser
from bwgmma.firmware.bundle import companions
from bwgmma.model.builds import PRESETS
from bwgmma.model.config import DotConfig, MmaConfig
from bwgmma.model.profiles import custom
from bwgmma.rtl.export import circuits
from bwgmma.rtl.export.header import described, options_of
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.verilog import export
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools


def modules(text):
    return re.findall(r"^module ([^(]+)\(", text, re.MULTILINE)


class Adder(Block):
    def __init__(self, step, *, loops=False):
        self._step, self._loops = step, loops
        super().__init__({"x": In(8), "y": Out(8)})

    def build(self, m):
        m.d.comb += self.y.eq((self.y if self._loops else self.x) + self._step)


class Chain(Block):
    def __init__(self, *steps):
        self._steps = steps
        super().__init__({"x": In(8), "y": Out(8)})

    def build(self, m):
        value = self.x
        for n, step in enumerate(self._steps):
            m.submodules[f"adder{n}"] = adder = Adder(step)
            m.d.comb += adder.x.eq(value)
            value = adder.y
        m.d.comb += self.y.eq(value)


def test_only_a_changed_module_is_lowered_again_and_the_cache_changes_no_byte(tmp_path, monkeypatch):
    lower, batches = circuits._lower, []
    monkeypatch.setattr(circuits, "_lower", lambda some: batches.append(len(some)) or lower(some))
    export(Chain(1, 2), "first", cache=tmp_path)
    changed = export(Chain(1, 3), "second", cache=tmp_path)
    again = export(Chain(1, 3), "second", cache=tmp_path)
    assert batches == [3, 1]
    monkeypatch.setattr(circuits, "BYTES_A_WORKER", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert changed == again == export(Chain(1, 3), "second") and batches[2:] == [1, 1, 1]


def test_a_cache_that_cannot_be_written_does_not_stop_an_export(tmp_path):
    (tmp_path / "file").touch()
    assert modules(export(Adder(1), "adder", cache=tmp_path / "file" / "modules").text) == ["adder"]


def test_a_fault_that_lowering_finds_is_reported_with_its_place():
    with pytest.raises(ToolError, match=r"(?s)CombinationalCycle.*test_verilog.py"):
        export(Adder(1, loops=True), "adder")


def test_sixteen_dot_units_share_one_module():
    text = design_of(MmaConfig()).text
    [dot] = [name for name in modules(text) if "dot_core" in name]
    assert len(re.findall(rf"^  {dot} ", text, re.MULTILINE)) == 16


def test_the_driver_and_the_register_map_go_beside_the_tile_alone():
    for_tile, for_unit = companions("bwgmma_tile", is_tile=True), companions("bwgmma_tile")
    in_c = {"bwgmma_driver.h", "bwgmma_driver.c", "bwgmma_runtime.h", "bwgmma_runtime.c"}
    assert for_tile.keys() - for_unit.keys() == {*in_c, "bwgmma.rdl"}


def test_modules_and_instances_are_named_for_their_roles():
    design = design_of(PRESETS["default"])
    assert {"bwgmma_tile_tmem_bank_ram", "bwgmma_tile_smem_bank_ram"} < set(design.ram_modules)
    assert set(design.ram_modules) == {name for name in modules(design.text) if name.endswith("_ram")}
    assert [name for name in modules(design.text) if re.search(r"\d$", name)] == []
    instances = re.findall(r"^  bwgmma_\w+ (\S+) +\(", design.text, re.MULTILINE)
    assert {"decoder", "scoreboard", "array", "tmem", "bank0"} < set(instances)
    assert all(re.fullmatch(r"[a-z][a-z_]*\d*", name) for name in instances)


@pytest.mark.parametrize(
    "config",
    [*PRESETS.values(), FULL_CONVERTER, MmaConfig(2, DotConfig(("bf16", "e2m1"), custom(8), stages=3), True)],
    ids=lambda config: config.unit,
)
def test_the_command_in_the_header_gives_the_same_build(config):
    parser = Parser()
    builds.add_options(parser)
    [again] = builds.configs([config.unit], parser.parse_args(list(options_of(config))))
    assert described(again) == described(config)


def test_the_header_states_version_command_configuration_and_latency(command):
    command("verilog", "dot", "--profile", "hopper_fp8", "--stages", 4, "--prefix", "acme")
    text = Path("acme_dot.v").read_text()
    assert "// Configuration: operands=e4m3/hopper_fp8" in text and "// Latency: 4 cycles" in text
    command(*shlex.split(re.search(r"bwgmma [\d.]+: bwgmma (.*)", text)[1]), "-o", "again")
    assert Path("again/acme_dot.v").read_text() == text


AXI_STREAM_BENCH = """
module bench;
  reg aclk = 0, aresetn = 0, valid = 0;
  wire ready, out_valid, last;
  wire [31:0] p;
  bwgmma_softmax dut(.aclk(aclk), .aresetn(aresetn), .s_axis_tvalid(valid), .s_axis_tready(ready), .s_axis_tlast(1'b1),
    .s_axis_tdata({8'd8, 8'd0, 32'h3F800000, 64'd0}), .m_axis_tdata(p), .m_axis_tvalid(out_valid), .m_axis_tready(1'b1),
    .m_axis_tlast(last));
  always #1 aclk = ~aclk;
  initial begin #2 aresetn = 1; valid = 1; #2 valid = 0; #200 $finish; end
  always @(posedge aclk) if (out_valid) $display("p %h last %b", p, last);
endmodule
"""


def test_axi_stream_ports_carry_the_fields_where_the_header_says(command):
    command("verilog", "softmax", "--axi-stream", "--lanes", 2, "--max-row", 4)
    assert (
        "s_axis_tdata: scores [63:0], scale [95:64], out_scale [101:96], format [108:104]"
        in Path("bwgmma_softmax.v").read_text()
    )
    Path("bench.v").write_text(AXI_STREAM_BENCH)
    icarus = tools.find(tools.ICARUS)
    process.run([icarus.path, "-o", "bench", "bench.v", "bwgmma_softmax.v"], env=icarus.environment())
    assert re.findall("p .*", process.run([icarus.path.with_name("vvp"), "bench"]))[0] == "p 38003800 last 1"
