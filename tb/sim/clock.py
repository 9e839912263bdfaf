"""The clock of our cocotb tests, and the cycle in which each thing happens. waves.h is its twin for C++."""

from collections.abc import Coroutine
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.simtime import get_sim_time
from cocotb.task import Task

from . import CYCLE_NS
from .drivers import ProtocolError, Transfer


def start_clock(dut: Any) -> None:
    """The simulator's own clock is quicker than Python's. It is safe since we write inputs only after an edge."""
    Clock(dut.clk, CYCLE_NS, unit="ns", impl="gpi").start(start_high=False)


def this_cycle() -> int:
    return int(get_sim_time("ns")) // CYCLE_NS


class Arrivals(list[Transfer]):
    """What a sink has received, with the cycle of each transfer."""

    def __init__(self) -> None:
        self.cycles: list[int] = []

    def append(self, transfer: Transfer) -> None:
        super().append(transfer)
        self.cycles.append(this_cycle())

    def clear(self) -> None:
        super().clear()
        self.cycles.clear()


class Guard:
    """Keeps the first complaint of its drivers, which cocotb would otherwise report in its own words."""

    def __init__(self) -> None:
        self._failure: ProtocolError | None = None

    def start(self, driver: Coroutine[Any, Any, None]) -> Task[None]:
        return cocotb.start_soon(self._guarded(driver))

    def check(self) -> None:
        if self._failure:
            raise self._failure

    async def _guarded(self, driver: Coroutine[Any, Any, None]) -> None:
        try:
            await driver
        except ProtocolError as error:
            self._failure = self._failure or ProtocolError(f"at cycle {this_cycle()}, {error}")
