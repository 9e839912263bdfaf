"""Two ports in the place of one, for a stream that must move in every cycle and so could never make up a wait.

Its requests alternate between them by their addresses, which gives each two cycles to find its bank free.
"""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import stream

from bwgmma.model.tile.constants import FRAGMENT_SIZE, log2
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.lib.streams import fires, queue_of, steer
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.tile.memory.access import MORE_ON_AN_FPGA, read
from bwgmma.rtl.tile.memory.banks import write_port

PLACES = 3  # In each reader.


def write_pair(m: Module, name: str, port: Any) -> list[Any]:
    """After a request that is marked `last`, both ports run empty, so commands keep their order."""
    request = port.request
    width = len(request.p.strobes) // FRAGMENT
    signature: Any = write_port(len(request.p.address), width)
    even, odd = (signature.create(path=(f"{name}_{x}",)) for x in ("even", "odd"))
    is_ending = Signal(name=f"{name}_is_ending")
    is_odd = request.p.address[log2(width)]
    m.d.comb += port.finished.eq(is_ending & even.request.ready & odd.request.ready)
    m.d.sync += is_ending.eq((fires(request) & request.p.last) | (is_ending & ~port.finished))
    may_go = ~is_ending | port.finished
    for half, chosen in ((even, ~is_odd), (odd, is_odd)):
        m.d.comb += [half.request.payload.eq(request.payload), half.request.valid.eq(request.valid & chosen & may_go)]
    # Not from `valid`, which for a load comes straight from the bus.
    m.d.comb += request.ready.eq(Mux(is_odd, odd.request.ready, even.request.ready) & may_go)
    return [even, odd]


def read_pair(m: Module, name: str, steps: stream.Interface, ports: list[Any]) -> stream.Interface:
    """As `read`, for pieces of a fragment."""
    is_odd = steps.p.address[FRAGMENT_SIZE]
    halves = [stream.Signature(steps.payload.shape()).create(path=(f"{name}_{x}_steps",)) for x in ("even", "odd")]
    m.d.comb += [half.payload.eq(steps.payload) for half in halves]
    steer(m, steps, is_odd, *reversed(halves))
    even, odd = (
        read(m, f"{x}_{name}", half, port, FRAGMENT_SIZE, places=PLACES)
        for x, half, port in zip(("even", "odd"), halves, ports, strict=True)
    )
    # Nothing waits for this queue, so it has a place for each of both readers' places.
    order = queue_of(m, "order", is_odd, 2 * (PLACES + optional_stages(MORE_ON_AN_FPGA)))
    pieces = stream.Signature(even.payload.shape()).create(path=(f"{name}_pieces",))
    m.d.comb += [
        order.i.valid.eq(fires(steps)),
        pieces.valid.eq(order.o.valid & Mux(order.o.payload, odd.valid, even.valid)),
        pieces.payload.eq(Mux(order.o.payload, odd.payload, even.payload)),
        order.o.ready.eq(fires(pieces)),
        Cat(even.ready, odd.ready).eq(fires(pieces) << order.o.payload),
    ]
    return pieces
