"""The AXI ports, from any power-up state, for all time and any behaviour of the surroundings."""

from assurance.prover import Claim, checked, exported
from bwgmma.model.builds import PRESETS
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.engines.copies import LoadEngine, StoreEngine
from bwgmma.rtl.tile.frontend.control import Control
from bwgmma.rtl.tile.plan import Plan
from bwgmma.rtl.tile.sequencer.fetch import JobFetch

TILE = PRESETS["fpga"]
ADDRESS = ("id", "addr", "len", "size", "burst", "lock", "cache", "prot")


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
    return checked(design, [_stands(design, "b", "resp"), _stands(design, "r", "data", "resp"), *once])


CLAIMS = {
    "axi-read": Claim(
        exported(lambda: LoadEngine(Plan(TILE))),
        lambda design: checked(design, _addresses(design, "ar")),
        (r"= (.*)bus_arready", r"= \g<1>1'b1"),
    ),
    "axi-fetch": Claim(
        exported(JobFetch),
        lambda design: checked(design, _addresses(design, "ar")),
        (r"= (.*)bus_arready", r"= \g<1>1'b1"),
    ),
    "axi-write": Claim(
        exported(lambda: StoreEngine(Plan(TILE))),
        lambda design: checked(design, [*_addresses(design, "aw"), _stands(design, "w", "data", "strb", "last")]),
        (r"= (.*)bus_wready", r"= \g<1>1'b1"),
    ),
    "axi-lite": Claim(exported(lambda: Control(TILE)), _subordinate, (r"= (.*)bus_bready", r"= \g<1>1'b1")),
}
