"""No stream stage loses, repeats or reorders a transfer: from any power-up state, whatever its surroundings do."""

import dataclasses
import re
from collections.abc import Callable

from amaranth.hdl import Module, Mux
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from assurance.faults import modules_of
from assurance.prover import Claim, checked, exported
from bwgmma.model.config import ConvertConfig, MmaConfig
from bwgmma.model.softmax_constants import SUM_BITS
from bwgmma.rtl.dot.unit import Dot
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.slices import Skid, paced, skid_after
from bwgmma.rtl.lib.streams import Buffer, Queue, fork, join, join_all, queue_of, route, stream_of
from bwgmma.rtl.lib.style import Style
from bwgmma.rtl.softmax.exponential import Exponential
from bwgmma.rtl.softmax.maximum import RowMaximum
from bwgmma.rtl.softmax.scaling import Scaling
from bwgmma.rtl.softmax.total import Reciprocal, RowSum
from bwgmma.tb.designs import design_of


class Detour(Block):
    """One of the functions that wire streams, on the way from `i` to `o`. Two paths differ in length."""

    only_style = Style.FPGA  # Where `paced` has its registers.
    i: stream.Interface
    o: stream.Interface

    def __init__(self, kind: str) -> None:
        self._kind = kind
        super().__init__({"i": In(stream_of({"bit": 1, "way": 1})), "o": Out(stream_of({"bit": 1, "way": 1}))})

    def build(self, m: Module) -> None:
        if self._kind == "paced":
            held = queue_of(m, "held", self.i.payload, 2)
            fork(m, self.i, held.i)
            wiring.connect(m, paced(m, "paced", held.o), wiring.flipped(self.o))
            return
        every, some = (queue_of(m, name, self.i.payload, 2) for name in ("every", "some"))
        late = skid_after(m, "skid", some.o)
        way = every.o.p.way
        m.d.comb += self.o.payload.eq(Mux(way, late.payload, every.o.payload))
        if self._kind == "route":
            route(m, self.i, (every.i, 1), (some.i, self.i.p.way))
            shared = stream_of({}).create()
            m.d.comb += [shared.valid.eq(late.valid | ~way), late.ready.eq(shared.ready)]
            join(m, every.o, shared, self.o, release=way)
        else:
            fork(m, self.i, every.i, some.i)
            join_all(m, self.o, every.o, late)


def _order(i_bit: str, o_bit: str, patience: int, counts: str = "1", **tied: str) -> Callable[[Design], str]:
    ports = f"i_valid && {counts}, i_ready, {i_bit}, o_valid, o_ready, {o_bit}"
    check = f"keeps_order #({patience}) (clk, rst, pick, {ports}, {{}});"
    return lambda design: checked(design, [check], "input pick", **tied)


def _array_of_delays(config: MmaConfig) -> Design:
    """The array, with each dot unit replaced by a delay that passes C on."""
    design, core, latency = design_of(config), "bwgmma_mma_dot_core", Dot().latency
    text = modules_of(design.text)[core]
    ports = "".join(re.findall(r"^(?:module|  input|  output) .*\n", text, re.MULTILINE))
    delay = f"""
      reg [{latency - 1}:0] valid, c;
      always @(posedge clk) valid <= rst ? 0 : {{valid, i_valid}};
      always @(posedge clk) c <= {{c, i_c[0]}};
      assign {{o_valid, o_d}} = {{valid[{latency - 1}], 31'd0, c[{latency - 1}]}};
    endmodule
    """
    return dataclasses.replace(design, text=design.text.replace(text, ports + delay))


ALWAYS_POPS = (r"assign pop = (.*?) & (.*);", r"assign pop = \2;")
ALWAYS_READY = (r"assign i_ready = .*;", "assign i_ready = 1;")
# Each passes a tag on. Two of them answer only the last transfer of a row.
SOFTMAX_STAGES: dict[str, tuple[Callable[[], Block], str]] = {
    "maximum": (lambda: RowMaximum(4, 1), "i_last"),
    "exponential": (lambda: Exponential(1, 1), "1"),
    "sum": (lambda: RowSum(1, 2, 1), "i_last"),
    "reciprocal": (lambda: Reciprocal(SUM_BITS + 4, 1), "1"),
    "scaling": (lambda: Scaling(1, 1), "1"),
}
CLAIMS = {
    **{
        f"queue-{depth}": Claim(
            exported(lambda depth=depth: Queue(1, depth)), _order("i_payload", "o_payload", 2), ALWAYS_POPS
        )
        for depth in (2, 3, 4)
    },
    **{
        f"buffer-{places}": Claim(
            exported(lambda places=places: Buffer(1, places)), _order("i_payload", "o_payload", 1), ALWAYS_READY
        )
        for places in (2, 3, 4)
    },
    "skid": Claim(exported(lambda: Skid(1)), _order("i_payload", "o_payload", 1), ALWAYS_READY),
    **{
        kind: Claim(exported(lambda kind=kind: Detour(kind)), _order("i_bit", "o_bit", 4), ALWAYS_READY)
        for kind in ("fork", "route", "paced")
    },
    # A refused transfer carries its destination through unchanged.
    "pipeline": Claim(
        lambda: design_of(ConvertConfig(1, generator=False)),
        _order("i_dest[0]", "o_y[0]", 2, i_saturate="3"),
        ALWAYS_READY,
    ),
    "array": Claim(
        lambda: _array_of_delays(MmaConfig(2)),
        _order("i_c[480]", "o_d[480]", 12),
        ALWAYS_POPS,
        quick=False,
        bdd_nodes=2_000_000,
    ),
    **{
        f"softmax-{name}": Claim(exported(make), _order("i_tag", "o_tag", 8, counts), ALWAYS_READY, quick=False)
        for name, (make, counts) in SOFTMAX_STAGES.items()
    },
}
