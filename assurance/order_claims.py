"""Dispatch, the scoreboard and the answers, with any instructions and any engines that keep their contracts."""

from collections.abc import Callable
from typing import Any, cast

from amaranth.lib import data

from assurance.prover import Claim, exported, monitor
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.registers import ENGINES
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.engines import ENGINE_TYPES
from bwgmma.rtl.tile.engines.scalar import ScalarEngine
from bwgmma.rtl.tile.frontend.dispatch import Dispatch
from bwgmma.rtl.tile.plan import Plan, instructions_of

PLAN = Plan(TileConfig(1, lanes=1, tmem_kib=2, smem_kib=1, vector=False))
DISPATCH = exported(lambda: Dispatch(PLAN))
# Enough to fill an engine's two entries and use one again. ABC finds no proof for all time.
ORDER_CYCLES, CYCLES = 7, 9
LOW_FRAGMENTS = 256  # Of global memory, for the two picked copies. With all of it, ABC does not end.
ARRAY, SCALAR = ENGINES.index("array"), ENGINES.index("scalar")


def _bits(*path: str | int) -> str:
    """A part of the footprint on offer."""
    offset = 0
    field: Any = data.Field(PLAN.footprint, 0)
    for key in path:
        field = cast(Any, data.Layout).cast(field.shape)[key]
        offset += field.offset
    return f"i_footprint[{offset} +: {field.width}]"


def _holds(witness: str, *span: str | int) -> str:
    start, end = (_bits(*span, each) for each in ("start", "end"))
    return f"({start} <= {witness} && {witness} < {end})"


def _surroundings() -> list[str]:
    """An instruction is for one engine, with or without an answer from the scalar one. Its offer stands."""
    lines = [
        "power_on reset(clk, rst);",
        "wire goes_now = !rst && i_valid && i_ready;",
        "wire [5:0] given = !goes_now ? 0 : i_fault ? i_scalar[answers_at] << 5 : i_engines, starts;",
        "wire [3:0] queued [0:5], open [0:5];",
    ]
    for n, name in enumerate(ENGINES):
        ports = f"given[{n}], {name}_valid, {name}_ready, ends[{n}], done[{n}], queued[{n}], open[{n}]"
        lines += [
            f"any_engine engine{n}(clk, rst, {ports});",
            f"assign starts[{n}] = !rst && {name}_valid && {name}_ready;",
        ]
    answers = ScalarEngine.command_layout(PLAN)["answers"].offset
    return [f"localparam answers_at = {answers};", *lines]


def _claim(lines: list[str], inputs: str = "") -> Callable[[Design], str]:
    free = ", ".join(filter(None, ["input [5:0] ends, input [2:0] engine, input also_scalar", inputs]))
    tied = {"rst": "", "done": "", "in_job": "1'b0", "i_engines": f"1 << engine | also_scalar << {SCALAR}"}
    return lambda design: monitor(design, "\n".join([*_surroundings(), *lines]), inputs=free, tied=tied)


def _touches(engine: str) -> str:
    """Whether the offer writes the local witness, reads it, and moves the global one, as far as this engine can."""
    instructions = instructions_of(engine)
    writes = _holds("local_at", "write") if any(each.destination for each in instructions) else "1'b0"
    reads = " || ".join(_holds("local_at", "reads", n) for n in range(PLAN.most_sources(engine))) or "1'b0"
    is_low = " && ".join(f"{_bits('transfer', each)} < {LOW_FRAGMENTS}" for each in ("start", "end"))
    moves = f"{is_low} && {_holds('global_at', 'transfer')}" if any(each.transfer for each in instructions) else "1'b0"
    return f"{{{writes}, {reads}, {moves}}}"


def _order(first: int, second: int) -> Callable[[Design], str]:
    """The prover picks two instructions for these engines, and an address of each kind."""
    write = _bits("write")
    # Products on one C are left to the array.
    excuse = f"{write} == first_write" if first == second == ARRAY else "1'b0"
    waits = "i_waits" if second == SCALAR else "1'b0"
    lines = [
        f"reg [{PLAN.local_bits - 1}:0] local_at; reg [27:0] global_at; reg [31:0] first_write; reg [2:0] did = 0;",
        f"wire [2:0] first_does = {_touches(ENGINES[first])}, does = {_touches(ENGINES[second])};",
        f"wire conflicts = {waits} || (did[0] && does[0]) || (did[2] && does[1]) || (did[1] && does[2])"
        f" || (did[2] && does[2] && !({excuse}));",
        f"wire has_first, first_is_open, second_is_next, pick_first = pick && given[{first}] && !has_first;",
        f"wire pick_second = pick && has_first && given[{second}] && conflicts && !i_fault;",
        "always @(posedge clk) if (rst) {local_at, global_at} <= witnesses;",
        f"always @(posedge clk) if (pick_first) {{did, first_write}} <= {{first_does, 32'd0 + {write}}};",
        f"follows earlier(clk, pick_first, open[{first}], done[{first}], has_first, , first_is_open);",
        f"follows later(clk, pick_second, queued[{second}], starts[{second}], , second_is_next, );",
        f"assign bad = second_is_next && {ENGINES[second]}_valid && first_is_open;",
    ]
    return _claim(lines, "input pick, input [63:0] witnesses")


def _once(design: Design) -> str:
    """Each engine gets just its own commands, in order. One bit of a command stands for it."""
    lines, checks = [], []
    for n, name in enumerate(ENGINES):
        layout = ENGINE_TYPES[name].command_layout(PLAN)
        field = "origin" if n == SCALAR else next(iter(layout.members))
        source = f"i_scalar[{layout[field].offset}]" if n == SCALAR else "i_command[0]"
        lines += [
            f"wire picked{n}, is_next{n}; reg mark{n} = 0;",
            f"always @(posedge clk) if (!picked{n}) mark{n} <= {source};",
            f"follows command{n}(clk, pick && given[{n}], queued[{n}], starts[{n}], picked{n}, is_next{n}, );",
        ]
        checks.append(f"({name}_valid && (queued[{n}] == 0 || (is_next{n} && {name}_{field}[0] != mark{n})))")
    return _claim([*lines, f"assign bad = !rst && ({' || '.join(checks)});"], "input pick")(design)


def _progress(design: Design) -> str:
    """While no engine is at work, one is offered a command. Once all have ended, any instruction is taken."""
    offers = " || ".join(f"{name}_valid" for name in ENGINES)
    at_work, waiting = (
        " || ".join(each.format(n) for n in range(6)) for each in ("open[{0}] != queued[{0}]", "open[{}]")
    )
    lines = [
        f"wire stuck, refuses, is_empty = !({waiting});",
        f"passes #(1) deadlock(clk, !rst && !is_empty && !({at_work} || {offers}), stuck);",
        "passes #(2) refusal(clk, !rst && is_empty && settled && refusal_ready && i_valid && !i_ready, refuses);",
        "assign bad = stuck || refuses;",
    ]
    return _claim(lines)(design)


def _answers(design: Design) -> str:
    """The scalar engine's memory takes a request at once, and serves it whenever it likes."""
    body = """
        power_on reset(clk, rst);
        reg reading = 0, writing = 0, offers = 0;
        reg [4:0] held;
        always @(posedge clk) if (!rst) begin
          reading <= source_request_valid || (reading && !source_arrived);
          writing <= target_request_valid || (writing && !target_finished);
          if (!offers || command_ready) {offers, held} <= next;
        end
        assign {command_valid, command_op, command_origin, command_answers} = {offers, held};
        assign {source_arrived, target_finished} = {reading, writing} & {2{serves}};
        wire out_of_order;
        keeps_order #(1) answers(clk, rst, pick, command_valid && command_answers, command_ready, command_origin[0],
                                 answer_valid, answer_ready, answer_origin[0], out_of_order);
        wire asks_again = (reading || writing) && (source_request_valid || target_request_valid);
        assign bad = out_of_order || (!rst && (asks_again || done != (command_valid && command_ready)));
    """
    driven = ("command_valid", "command_op", "command_origin", "command_answers", "source_arrived", "target_finished")
    return monitor(
        design, body, inputs="input pick, serves, input [5:0] next", tied=dict.fromkeys(("rst", *driven), "")
    )


NEVER_WAITS = (r"assign conflicts = .*;", "assign conflicts = 0;")
CLAIMS = {
    **{
        f"order-{ENGINES[first]}-{name}": Claim(
            DISPATCH, _order(first, second), NEVER_WAITS, quick=False, cycles=ORDER_CYCLES
        )
        for first in range(len(ENGINES))
        for second, name in enumerate(ENGINES)
        if first != second or not ENGINE_TYPES[name].keeps_order
    },
    "answers-once": Claim(exported(lambda: ScalarEngine(PLAN)), _answers, (r"= (.*)answer_ready", r"= \g<1>1'b1")),
    "dispatch-once": Claim(DISPATCH, _once, (r"assign fits = .*;", "assign fits = 1;"), quick=False, cycles=CYCLES),
    "dispatch-progress": Claim(
        DISPATCH, _progress, (r"assign conflicts = .*;", "assign conflicts = -1;"), quick=False, cycles=CYCLES
    ),
}
