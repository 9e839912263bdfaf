"""Registers that cut a stream's handshake, so that a long chain of `ready` fits a cycle."""

from typing import Any

from amaranth.hdl import Module, Mux, Shape, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.streams import fires
from bwgmma.rtl.lib.style import optional_stages


class Skid(Block):
    """One transfer a cycle, with every output a register. A spare place catches the one that a stall meets."""

    is_generic = True
    latency = 1
    i: stream.Interface
    o: stream.Interface

    def __init__(self, shape: Any) -> None:
        self._width = Shape.cast(shape).width
        super().__init__({"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))})

    def build(self, m: Module) -> None:
        shown = Signal(self._width, reset_less=True)
        spare = Signal(self._width, reset_less=True)
        output_free = named(m, "output_free", self.o.ready | ~self.o.valid)
        has_spare = Signal()
        m.d.sync += has_spare.eq(~output_free & (has_spare | self.i.valid))
        with m.If(output_free):
            m.d.sync += [self.o.valid.eq(has_spare | self.i.valid), shown.eq(Mux(has_spare, spare, self.i.payload))]
        with m.If(~has_spare):
            m.d.sync += spare.eq(self.i.payload)
        m.d.comb += [self.i.ready.eq(~has_spare), self.o.payload.eq(shown)]


def optional_skid(m: Module, name: str, source: stream.Interface) -> stream.Interface:
    return skid_after(m, name, source) if optional_stages() else source


def skid_after(m: Module, name: str, source: stream.Interface) -> stream.Interface:
    m.submodules[name] = skid = Skid(source.payload.shape())
    wiring.connect(m, source, skid.i)
    return skid.o


def optional_relay(m: Module, name: str, source: stream.Interface) -> stream.Interface:
    """As `optional_skid`, with one place and no multiplexer, for a stream that moves every second cycle at most."""
    if not optional_stages():
        return source
    result = stream.Signature(source.payload.shape()).create(path=(name,))
    held = Signal(len(Value.cast(source.payload)), name=f"{name}_held", reset_less=True)
    m.d.sync += result.valid.eq(Mux(result.valid, ~result.ready, source.valid))
    with m.If(~result.valid):
        m.d.sync += held.eq(source.payload)
    m.d.comb += [source.ready.eq(~result.valid), result.payload.eq(held)]
    return result


def isolated(m: Module, name: str, source: stream.Interface) -> Any:
    """The payload, or zeros while it is not valid, so that the logic behind it rests. An FPGA has no time for it."""
    if optional_stages():
        return source.payload
    return named(m, name, source.payload.shape()(Mux(source.valid, Value.cast(source.payload), 0)))


def gated(m: Module, name: str, source: stream.Interface, allowed: Value | int) -> stream.Interface:
    """The transfers of `source`, each once it is `allowed`, which must then stay so."""
    result = stream.Signature(source.payload.shape()).create(path=(name,))
    m.d.comb += result.payload.eq(source.payload)
    m.d.comb += [result.valid.eq(source.valid & allowed), source.ready.eq(result.ready & allowed)]
    return result


def paced(m: Module, name: str, source: stream.Interface, allowed: Value | int = 1) -> stream.Interface:
    """As `gated`, for a stream that need not move in every cycle.

    In the FPGA style both directions of the handshake are registers, and the payload is not copied. A transfer then
    takes three cycles, and its payload stands for one of them before it is offered.
    """
    if not optional_stages():
        return gated(m, name, source, allowed)
    result = stream.Signature(source.payload.shape()).create(path=(name,))
    taken = Signal(name=f"{name}_taken")
    m.d.sync += [taken.eq(fires(result)), result.valid.eq(source.valid & allowed & ~fires(result) & ~taken)]
    m.d.comb += [result.payload.eq(source.payload), source.ready.eq(taken)]
    return result


def ready_for_next(busy: Value, finishing: Value) -> Value:
    """The `ready` of a block that holds one command. In the FPGA style it is a register, which costs a cycle."""
    return ~busy if optional_stages() else ~busy | finishing


def optional_register(m: Module, name: str, value: Value) -> Value:
    """In the FPGA style, the value of a cycle ago: for what follows from inputs that have stood still since."""
    if not optional_stages():
        return value
    register = Signal(len(value), name=f"{name}_late", reset_less=True)
    m.d.sync += register.eq(value)
    return register
