"""The cocotb test behind every testbench: it plays the job in the current folder and records what comes out.

A simulator loads it as `sim.player`, outside the package, whose import would cost every job a second. So this
module and those that it imports reach each other by relative names, and need neither numpy nor anything else of ours.
"""

import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cocotb
from cocotb.task import Task
from cocotb.triggers import ClockCycles, RisingEdge, Timer

from . import CYCLE_NS
from .clock import Arrivals, Guard, start_clock, this_cycle
from .drivers import ProtocolError, StreamSink, StreamSource, Transfer
from .traffic import Traffic, pauses

CYCLES_A_LOOK = 16  # Between two looks at the drivers' progress, each of which costs as much as a cycle.


class Player:
    """`job` is what `Job.save` wrote."""

    def __init__(self, dut: Any, job: dict[str, Any], traffic: Traffic) -> None:
        self._dut, self._job = dut, job
        self._rng = random.Random(traffic.seed)
        self._noise = None if "icarus" in str(cocotb.SIM_NAME).lower() else random.Random(traffic.seed)
        self._sources = {
            stream: StreamSource(dut, stream, ports, pauses(self._rng, traffic.idle))
            for stream, ports in job["sources"].items()
        }
        stalls, waits = pauses(self._rng, traffic.stall), pauses(self._rng, traffic.wait)
        self._sink = StreamSink(dut, "o", job["sink"], stalls, waits)
        self._tasks: list[Task[None]] = []
        self._received, self._guard = Arrivals(), Guard()

    async def restart(self) -> None:
        """One cycle of reset, with the inputs left as they were, and then the job from its beginning."""
        for task in self._tasks:
            task.cancel()
        self._dut.rst.value = 1
        await RisingEdge(self._dut.clk)
        self._dut.rst.value = 0
        self._received = Arrivals()
        drivers = [source.send(self._transfers(name), self._noise) for name, source in self._sources.items()]
        self._tasks = [self._guard.start(each) for each in (*drivers, self._sink.receive(self._received))]

    async def reach_mid_flight(self) -> None:
        name = list(self._sources)[-1]
        target = self._rng.randint(1, min(40, self._job["transfers"][name]))
        await self._dut.clk.falling_edge  # Mid-cycle, when the drivers have dealt with the rising edge.
        await self._wait(lambda: self._sources[name].sent >= target, 1)
        await ClockCycles(self._dut.clk, self._rng.randint(1, 6))

    async def finish(self) -> int:
        """The cycles up to the last output."""
        due, received, reset = self._job["transfers"]["o"], self._received, this_cycle()
        await self._dut.clk.falling_edge
        await self._wait(lambda: len(received) >= due, CYCLES_A_LOOK)
        await Timer(self._job["quiet"] * CYCLE_NS, "ns")
        self._guard.check()
        if len(received) > due:
            surplus = f"o_valid gave more than the {due} outputs that were due"
            raise ProtocolError(f"at cycle {received.cycles[due]}, broken handshake: {surplus}")
        for name, size in self._job["sink"].items():
            Path(f"{name}.bin").write_bytes(b"".join(each[name].to_bytes(size, "little") for each in received))
        Path("cycles.bin").write_bytes(b"".join(cycle.to_bytes(8, "little") for cycle in received.cycles))
        return max(received.cycles, default=reset) - reset

    async def _wait(self, finished: Callable[[], bool], cycles_a_look: int) -> None:
        moved, last_move, reported = 0, this_cycle(), time.monotonic()
        step = Timer(cycles_a_look * CYCLE_NS, "ns")
        while not finished():
            await step
            self._guard.check()
            if (count := len(self._received) + sum(source.sent for source in self._sources.values())) != moved:
                moved, last_move = count, this_cycle()
            if this_cycle() - last_move > self._job["patience"]:
                raise ProtocolError(f"at cycle {last_move}, the unit hangs with {' and '.join(self._low_ports())} low")
            if time.monotonic() - reported > 0.5:
                reported = time.monotonic()
                print("progress", len(self._received), flush=True)

    def _low_ports(self) -> list[str]:
        waiting = [name for name, source in self._sources.items() if source.sent < self._job["transfers"][name]]
        readies = [f"{name}_ready" for name in waiting if hasattr(self._dut, f"{name}_ready")]
        return [*(name for name in readies if self._dut[name].value != 1), "o_valid"]

    def _transfers(self, stream: str) -> Iterator[Transfer | None]:
        fed, fed_from = self._job["feedback"] or ("", "")
        values = {name: _numbers(f"{name}.bin", size) for name, size in self._job["sources"][stream].items()}
        for n in range(self._job["transfers"][stream]):
            transfer = {name: rows[n % len(rows)] for name, rows in values.items()}
            if fed in values and (earlier := n - len(values[fed])) >= 0:
                while len(self._received) <= earlier:
                    yield None
                transfer[fed] = self._received[earlier][fed_from]
            yield transfer


def _numbers(file: str, size: int) -> list[int]:
    content = Path(file).read_bytes()
    return [int.from_bytes(content[start : start + size], "little") for start in range(0, len(content), size)]


@cocotb.test()
async def play(dut: Any) -> None:
    traffic = Traffic(**json.loads(Path("traffic.json").read_text()))
    player = Player(dut, json.loads(Path("job.json").read_text()), traffic)
    start_clock(dut)
    try:
        await player.restart()
        for _ in range(traffic.resets):
            await player.reach_mid_flight()
            await player.restart()
        print("cycles", await player.finish(), flush=True)
    except ProtocolError as error:
        print("error:", error, flush=True)
        raise
