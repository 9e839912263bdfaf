"""Flow control, from any power-up state, for all time and any behaviour of the surroundings."""

import functools
from collections.abc import Callable

from assurance.prover import Claim, monitor
from bwgmma.model.builds import PRESETS
from bwgmma.model.config import ConvertConfig
from bwgmma.rtl.block import Block
from bwgmma.rtl.design import Design
from bwgmma.rtl.streams import Queue
from bwgmma.rtl.tile.control import Control
from bwgmma.rtl.tile.copies import LoadEngine, StoreEngine
from bwgmma.rtl.tile.plan import Plan
from bwgmma.rtl.verilog import export
from bwgmma.tb.designs import design_of

TILE = PRESETS["fpga"]
ADDRESS = ("id", "addr", "len", "size", "burst", "lock", "cache", "prot")


def _exported(make: Callable[[], Block]) -> Callable[[], Design]:
    return functools.cache(lambda: export(make(), "block"))


def _checked(design: Design, checks: list[str], inputs: str = "", **tied: str) -> str:
    """Each check is an instance of a specification, with `{}` for its output."""
    lines = [
        check.format(f"failed[{n}]").replace("(clk", f"check{n}(clk", 1).replace("(rst", f"check{n}(rst", 1)
        for n, check in enumerate(checks)
    ]
    body = (
        f"wire [{len(checks) - 1}:0] failed;\npower_on reset(clk, rst);\n"
        + "\n".join(lines)
        + "\nassign bad = |failed;"
    )
    return monitor(design, body, inputs=inputs, tied={"rst": "", **tied})


def _order(i_bit: str, o_bit: str, patience: int, **tied: str) -> Callable[[Design], str]:
    check = f"keeps_order #({patience}) (clk, rst, pick, i_valid, i_ready, {i_bit}, o_valid, o_ready, {o_bit}, {{}});"
    return lambda design: _checked(design, [check], "input pick", **tied)


def _stands(design: Design, channel: str, *fields: str) -> str:
    names = [f"bus_{channel}{field}" for field in fields]
    width = sum(design.outputs[name] for name in names)
    payload = "{{" + ", ".join(names) + "}}"
    return f"offer_stands #({width}) (clk, rst, bus_{channel}valid, bus_{channel}ready, {payload}, {{}});"


def _addresses(design: Design, channel: str) -> list[str]:
    ports = ", ".join(f"bus_{channel}{field}" for field in ("valid", "addr", "len", "size", "burst"))
    return [_stands(design, channel, *ADDRESS), f"burst_is_legal (rst, {ports}, {{}});"]


def _subordinate(design: Design) -> str:
    once = [
        f"answers_once (clk, rst, bus_{request}valid && bus_{request}ready, "
        f"bus_{response}valid, bus_{response}ready, {{}});"
        for request, response in (("aw", "b"), ("w", "b"), ("ar", "r"))
    ]
    return _checked(design, [_stands(design, "b", "resp"), _stands(design, "r", "data", "resp"), *once])


ALWAYS_POPS = (r"assign pop = (.*?) & (.*);", r"assign pop = \2;")
CLAIMS = {
    **{
        f"queue-{depth}": Claim(
            _exported(lambda depth=depth: Queue(1, depth)), _order("i_payload", "o_payload", 2), ALWAYS_POPS
        )
        for depth in (2, 3, 4)
    },
    # A refused transfer carries its destination through unchanged.
    "pipeline": Claim(
        lambda: design_of(ConvertConfig(1, generator=False)),
        _order("i_dest[0]", "o_y[0]", 2, i_saturate="3"),
        (r"assign i_ready = .*;", "assign i_ready = 1;"),
    ),
    "axi-read": Claim(
        _exported(lambda: LoadEngine(Plan(TILE))),
        lambda design: _checked(design, _addresses(design, "ar")),
        (r"= (.*)bus_arready", r"= \g<1>1'b1"),
    ),
    "axi-write": Claim(
        _exported(lambda: StoreEngine(Plan(TILE))),
        lambda design: _checked(design, [*_addresses(design, "aw"), _stands(design, "w", "data", "strb", "last")]),
        (r"= (.*)bus_wready", r"= \g<1>1'b1"),
    ),
    "axi-lite": Claim(_exported(lambda: Control(TILE)), _subordinate, (r"= (.*)bus_bready", r"= \g<1>1'b1")),
}
