"""The sequencer, and the whole tile around engines that only keep their contracts, go on while the bus answers."""

import dataclasses
import functools
import re

from assurance.order_claims import PLAN
from assurance.prover import Claim, exported, monitor
from assurance.surgery import Probing, hollowed, with_bodies
from bwgmma.model.tile.registers import ENGINES
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.sequencer.unit import Sequencer
from bwgmma.rtl.tile.unit import Tile

RAMS = r"\w*core_\w+_ram"  # So a job's program and its registers are anything at all.
LONGEST_WORD = 40  # A multiplication after a jump, in cycles.
LONGEST_PAUSE = 12
REPLACED = [f"{name}_engine" for name in ENGINES if name != "scalar"]
STAND_IN = """
  wire wants_command, wants_to_end, wants_to_fail;
  reg [1:0] open = 0;
  reg has_failed = 0;
  wire starts = !rst && command_valid && wants_command;
  (* keep *) wire at_work = !rst && (command_valid || open != 0);
  assign command_ready = wants_command, done = wants_to_end && (starts || open != 0);
  always @(posedge clk) open <= open + starts - done;
"""
FAILING = """
  always @(posedge clk) has_failed <= has_failed ? !error_ready : open != 0 && wants_to_fail;
  assign error_valid = has_failed;
"""


def _bus(prefix: str) -> str:
    ports = ", ".join(prefix + name for name in ("arvalid", "arready", "arlen", "rready"))
    outputs = "bus_moves, awaits_bus"
    return f"wire {outputs}; any_read_bus bus(clk, rst, {ports}, offers, {prefix}rvalid, {outputs});"


IN_SEQUENCER = Probing({"has_word": "core.valid", "advances": "core.advance"})


def _sequencer(design: Design) -> str:
    """Once it is told to stop, a word that it carries out no longer counts as progress. So it must end the job."""
    body = f"""
        power_on reset(clk, rst);
        {_bus("bus_")}
        reg is_stopped = 0;
        always @(posedge clk) is_stopped <= !rst && busy && (is_stopped || stop);
        wire moves = bus_moves || (o_valid && o_ready) || (has_word && advances && !is_stopped);
        wire is_excused = awaits_bus || (o_valid && !o_ready) || !drained;
        keeps_moving #({LONGEST_WORD}) progress(clk, !rst && busy, moves, is_excused, bad);
    """
    return monitor(IN_SEQUENCER.ports(design), body, inputs="input offers", tied={"rst": "", "bus_rvalid": ""})


def _stand_in(module: str, outputs: list[str]) -> str | None:
    if module not in REPLACED:
        return None
    quiet = [f"  assign {each} = 0;\n" for each in outputs if each not in ("command_ready", "done", "error_valid")]
    return "".join([STAND_IN, FAILING * ("error_valid" in outputs), *quiet])


@functools.cache
def _tile_design() -> Design:
    design = hollowed(with_bodies(exported(lambda: Tile(PLAN.config))(), _stand_in), RAMS)
    text, count = re.subn(
        r"assign conflicts = .* & ", "wire [31:0] any_overlap; assign conflicts = any_overlap & ", design.text
    )
    assert count == 1
    return dataclasses.replace(design, text=text)


IN_TILE = Probing(
    {
        "has_word": "sequencer.core.valid",
        "advances": "sequencer.core.advance",
        "multiplies": "sequencer.core.begun",
        "job_starts": "sequencer.starting",
        "job_ends": "sequencer.leaves",
        "is_decoded": "dispatch.i_valid",
        "is_dispatched": "dispatch.i_ready",
        **{f"{name}_works": f"{name}.at_work" for name in ENGINES if name != "scalar"},
        **{f"{name}_ends": f"{name}.done" for name in ENGINES},
    }
)


def _tile(design: Design) -> str:
    """Any instruction may conflict with any other. How long a multiplication takes is the sequencer's claim."""
    works, ends = (" || ".join(each for each in IN_TILE.shown if each.endswith(kind)) for kind in ("_works", "_ends"))
    body = f"""
        power_on reset(clk, rst);
        {_bus("m_axi_")}
        wire passes_on = (o_valid && o_ready) || (has_word && advances) || (is_decoded && is_dispatched);
        wire moves = bus_moves || passes_on || job_starts || {ends};
        wire is_excused = awaits_bus || (o_valid && !o_ready) || multiplies || {works};
        keeps_moving #({LONGEST_PAUSE}) progress(clk, !rst && (busy || i_valid), moves, is_excused, bad);
    """
    idle = {f"s_axil_{each}valid": "1'b0" for each in ("aw", "w", "ar")}
    return monitor(IN_TILE.ports(design), body, inputs="input offers", tied={"rst": "", "m_axi_rvalid": "", **idle})


CLAIMS = {
    "sequencer-progress": Claim(
        functools.cache(lambda: hollowed(exported(Sequencer)(), RAMS)),
        _sequencer,
        (r"assign leaves = .*;", "assign leaves = 0;"),
        prepare=IN_SEQUENCER,
        quick=False,
        cycles=60,
    ),
    "tile-progress": Claim(
        _tile_design,
        _tile,
        (r"assign conflicts = .*;", "assign conflicts = -1;"),
        prepare=IN_TILE,
        quick=False,
        cycles=27,
    ),
}
