"""`bwgmma verify` and `bwgmma vectors`, on designs that are not ours and on some that are."""

import json
from pathlib import Path

import pytest

from bwgmma.tb import process, tools
from bwgmma.tb.errors import ToolError

EXAMPLE = Path(__file__).parents[1] / "examples" / "verify"
DESIGN, PORTS = EXAMPLE / "plain_dot.v", EXAMPLE / "plain_dot.toml"
CONVERTER_MAP = """
unit = "convert"
top = "bwgmma_convert"
ports = { clock = "clk", reset = "rst", x = "i_x", random = "i_random", y = "code", in_valid = "i_valid", \
in_ready = "i_ready", out_valid = "o_valid", out_ready = "o_ready" }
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
    Path("narrow.v").write_text(
        "module narrow(input clk, rst, i_valid, o_ready, input [31:0] i_x, i_random, input [1:0] mode, output [7:0] code, output i_ready, o_valid);\n"
        "wire [31:0] y; assign code = y[7:0];\n"
        "bwgmma_convert unit(.clk(clk), .rst(rst), .i_x(i_x), .i_random(i_random), .i_dest(32'd0), .i_format(5'd0), .i_rounding(mode),\n"
        ".i_saturate(2'd1), .i_neg(1'b0), .i_abs(1'b0), .i_byte_sel(2'd0), .i_valid(i_valid), .i_ready(i_ready), .o_valid(o_valid),\n"
        ".o_ready(o_ready), .o_y(y));\nendmodule\n"
    )
    Path("map.toml").write_text(CONVERTER_MAP.replace("bwgmma_convert", "narrow") + 'constants = { mode = "2\'d2" }')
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
    command("vectors", unit, *options, "--cases", 96, "-o", ".")
    icarus = tools.find(tools.ICARUS)
    process.run([icarus.path, "-o", "bench", f"bwgmma_{unit}.v", f"bwgmma_{unit}_bench.v"], env=icarus.environment())
    assert "PASS: 96 cases" in process.run([icarus.path.with_name("vvp"), "bench"])
    expected = Path(f"bwgmma_{unit}_{result}.hex")
    expected.write_text(expected.read_text()[:-9] + "12345678\n")
    lines = []
    with pytest.raises(ToolError):
        process.run([icarus.path.with_name("vvp"), "bench"], on_line=lines.append)
    assert "FAIL: 1 wrong, 0 missing" in lines
