"""What the front end needs of an engine."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from amaranth.hdl import Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.memory.addresses import generate_addresses
from bwgmma.rtl.tile.memory.banks import read_port, write_port
from bwgmma.rtl.tile.plan import Plan

Commands = list[tuple[Value, Mapping[str, Any]]]


class Engine(Block):
    """Takes commands in order, and pulses `done` as each one has taken effect.

    A command is checked and its hazards are over, so an engine looks at neither.
    """

    full_depth: ClassVar[int]  # Instructions that it holds, waiting or under way, beside an array that is fast.
    keeps_order: ClassVar[bool] = False  # Whether its accesses follow its commands, so it need not wait for itself.
    command: stream.Interface
    done: Signal

    def __init__(
        self, plan: Plan, reads: dict[str, int], writes: dict[str, int], address_bits: int, **ports: Any
    ) -> None:
        """A subclass takes the plan alone. It gives its memory ports with their widths in fragments."""
        self._plan, self._depth = plan, self.depth(plan)
        self._addresses = functools.partial(generate_addresses, gapless=not plan.config.is_narrow)
        super().__init__(
            {
                "command": In(stream.Signature(self.command_layout(plan))),
                "done": Out(1),
                **{name: Out(read_port(address_bits, width)) for name, width in reads.items()},
                **{name: Out(write_port(address_bits, width)) for name, width in writes.items()},
                **ports,
            }
        )

    @classmethod
    def depth(cls, plan: Plan) -> int:
        """Each entry costs comparators in the scoreboard, and a slow array leaves time enough with two."""
        return cls.full_depth if plan.config.is_fast else 2

    @classmethod
    def command_layout(cls, plan: Plan) -> data.StructLayout:
        raise NotImplementedError

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        """For each family of its instructions: whether the decoder holds one, and the command's fields if so."""
        raise NotImplementedError
