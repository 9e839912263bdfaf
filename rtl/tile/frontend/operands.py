"""The instruction in the decoder, as wires: what the records' formulas and the engines' commands are worked out on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Value

from bwgmma.model.formats import Format
from bwgmma.model.tile.constants import FRAGMENT_SIZE, SMEM_BASE, log2
from bwgmma.model.tile.effects import Access, Place
from bwgmma.model.tile.isa import INSTRUCTIONS
from bwgmma.rtl.lib.formats import is_format, per_format
from bwgmma.rtl.lib.logic import named, one_hot_select, resized
from bwgmma.rtl.tile.plan import COUNT_BITS, Plan


class Address(NamedTuple):
    start: Value  # A local address.
    misaligned: Value
    outside: Value  # Whether `start` stands for an address that is in neither memory.


class Wires:
    """`op` has a bit for each instruction's name, and `request` its operands."""

    def __init__(
        self, m: Module, plan: Plan, op: Mapping[str, Value], request: Any, settings: Mapping[str, Value], shape: Value
    ) -> None:
        self.plan, self.config, self.op, self.request = plan, plan.config, op, request
        self.shape_fragments: Any = named(m, "shape_fragments", shape)
        self._values = {"rs1": request.rs1, "rs2": request.rs2[:32], "rd": request.rd, **settings}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def bits(self, value: Any, low: int, high: int) -> Value:
        return Value.cast(value)[low:high]

    def choose(self, condition: Any, if_true: Any, if_false: Any) -> Value:
        return Mux(condition, if_true, if_false)

    def is_format(self, setting: str, formats: Iterable[Format]) -> Value:
        return is_format(self[setting], formats)

    def per_format(self, setting: str, formats: Sequence[Format], value: Callable[[Format], Any]) -> Value:
        return per_format(self[setting], formats, value)

    def is_any(self, *names: str) -> Value:
        return Cat(self.op[name] for name in names).any()

    def start(self, instruction: str, access: str) -> Value:
        return self.address(INSTRUCTIONS[instruction].accesses[access]).start

    def address(self, access: Access) -> Address:
        given, is_numbered = self[access.at], access.place is Place.TMEM_FRAGMENT
        fragment, bits = given if is_numbered else given[FRAGMENT_SIZE:], self.plan.tmem_bits
        start, outside = fragment[:bits], fragment[bits:].any()
        if access.offset:
            moved = start + self[access.offset]
            start, outside = moved[:bits], outside | moved[bits:].any()
        if access.place in (Place.SMEM, Place.EITHER):
            top = self.plan.smem_bits + FRAGMENT_SIZE
            in_smem = Const(1) if access.place is Place.SMEM else given[-1]
            start = Mux(in_smem, Cat(resized(given[FRAGMENT_SIZE:top], self.plan.local_bits - 1), 1), start)
            outside = Mux(in_smem, given[top:] != SMEM_BASE >> top, outside)
        return Address(start, Const(0) if is_numbered else given[: log2(access.alignment)].any(), outside)

    def flag(self, instruction: str, name: str) -> Value:
        """Of one bit. It is 0 for any other instruction."""
        return self.op[instruction] & self.request.word[INSTRUCTIONS[instruction].flag_fields()[name].start]

    def transfer(self) -> dict[str, Value]:
        """The global rows of a copy, in fragments. The counts are one less, so that 4,096 fits 12 bits."""
        rows = {name: each.transfer for name, each in INSTRUCTIONS.items() if each.transfer and each.transfer.stride}

        def of_shape(field: Callable[[Value], Value]) -> Value:
            users = {each.shape: [name for name in rows if rows[name].shape == each.shape] for each in rows.values()}
            return one_hot_select((self.is_any(*names), field(self[shape])) for shape, names in users.items())

        return {
            "global_address": self["rs2"][FRAGMENT_SIZE:],
            "stride": one_hot_select((self.op[name], self[each.stride][FRAGMENT_SIZE:]) for name, each in rows.items()),
            "last_row": of_shape(last_row),
            "last_fragment": of_shape(last_fragment),
        }


def last_row(shape: Value) -> Value:
    return (shape[16:] - 1)[:COUNT_BITS]


def last_fragment(shape: Value) -> Value:
    return (shape[:16] - 1)[FRAGMENT_SIZE:16]
