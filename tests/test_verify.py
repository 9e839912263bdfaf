"""`bwgmma verify` and `bwgmma vectors`, on designs that are not ours and on some that are."""

import json
from pathlib import Path

import pytest

from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools

EXAMPLE = Path(__file__).parents[1] / "examples" / "verify"
DESIGN, PORTS = EXAMPLE / "plain_dot.v", EXAMPLE / "plain_dot.toml"
NARROW = """
module narrow(input clk, rst, valid, taken, input [31:0] x, noise, input [1:0] mode, output [7:0] code,
              output ready, done);
  wire [31:0] y;
  assign code = y[7:0];
  bwgmma_convert unit(.clk(clk), .rst(rst), .i_x(x), .i_random(noise), .i_dest(32'd0), .i_format(5'd0),
    .i_rounding(mode), .i_saturate(2'd1), .i_neg(1'b0), .i_abs(1'b0), .i_byte_sel(2'd0), .i_valid(valid),
    .i_ready(ready), .o_valid(done), .o_ready(taken), .o_y(y));
endmodule
"""
CONVERTER_MAP = """
unit = "convert"
top = "narrow"
constants = { mode = "2'd2" }

[ports]
clock = "clk"
reset = "rst"
x = "x"
random = "noise"
y = "code"
in_valid = "valid"
in_ready = "ready"
out_valid = "done"
out_ready = "taken"
"""


def verdict(command, *words):
    status = command.status("verify", *words, "--cases", 300, "--json")
    report = json.loads(command.out)
    assert status == (report["mismatches"] > 0)
    return report


def test_the_planted_fault_is_found_and_made_small(command):
    report = verdict(command, DESIGN, "--ports", PORTS)
    assert report["matches"] == []
    assert (
        report["smallest_failure"][0].endswith("a 38=1, b 01=0.001953125")
        and report["smallest_failure"][1] == "c 00000000=0"
    )


def test_a_sound_design_passes_and_is_named_when_held_to_another_profile(command):
    Path("sound.v").write_text(DESIGN.read_text().replace("FAULTY = 1", "FAULTY = 0"))
    assert verdict(command, "sound.v", "--ports", PORTS)["mismatches"] == 0
    report = verdict(command, "sound.v", "--ports", PORTS, "--profile", "hopper_fp8")
    assert report["mismatches"] and report["matches"] == ["exact"]


def test_a_converter_with_a_handshake(command):
    command("verilog", "convert", "--lanes", 1, "--no-generator")
    Path("narrow.v").write_text(NARROW)
    Path("map.toml").write_text(CONVERTER_MAP)
    report = verdict(command, "narrow.v", "bwgmma_convert.v", "--ports", "map.toml")
    assert report["mismatches"] and report["matches"] == ["stochastic with saturate finite"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("latency = 1", "", "either a latency or"),
        ("latency = 1", "latency = 1\nproducts = 16", "expects 256 bit"),
        ('clock = "clock"', "", "dangling input port"),
        ('"left"', '"lhs"', "do not compile"),
        ("c = ", "acc = ", "no key 'acc'"),
        ("[ports]", "[ports", "cannot use the port map"),
    ],
)
def test_a_wrong_port_map_is_explained(command, old, new, cause):
    Path("map.toml").write_text(PORTS.read_text().replace(old, new))
    command.refuses("verify", DESIGN, "--ports", "map.toml", because=cause)


@pytest.mark.parametrize(
    ("unit", "options", "result"), [("dot", ("--formats", "e2m1,e3m2"), "o_d"), ("convert", ("--lanes", 1), "o_y")]
)
def test_exported_vectors_check_themselves(command, unit, options, result):
    assert command("vectors", unit, *options, "--cases", 96, "-o", "../my data").startswith("cd '../my data' && ")
    icarus = tools.find(tools.ICARUS)
    process.run([icarus.path, "-o", "bench", f"bwgmma_{unit}.v", f"bwgmma_{unit}_bench.v"], env=icarus.environment())
    assert "PASS: 96 cases" in process.run([icarus.path.with_name("vvp"), "bench"])
    expected = Path(f"bwgmma_{unit}_{result}.hex")
    expected.write_text(expected.read_text()[:-9] + "12345678\n")
    lines = []
    with pytest.raises(ToolError):
        process.run([icarus.path.with_name("vvp"), "bench"], on_line=lines.append)
    assert "FAIL: 1 wrong, 0 missing" in lines
