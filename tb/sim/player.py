"""The cocotb test behind every bench: it plays the job in the current folder and records what comes out.

A simulator loads it as `sim.player`, outside the package, whose import would cost every job a second. So this
module and those that it imports reach each other by relative names, and need nothing else of ours.
"""

import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.task import Task
from cocotb.triggers import ClockCycles, RisingEdge

from .drivers import ProtocolError, StreamSink, StreamSource, Transfer
from .job import OUTPUT_STREAM, Job, payload_ports
from .traffic import Traffic, pauses

QUIET_CYCLES = 40  # Longer than any pipeline, so that a surplus output would show.


class Player:
    def __init__(self, dut: Any, job: Job, traffic: Traffic, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        self._dut, self._job = dut, job
        self._rng = random.Random(traffic.seed)
        self._noise = None if "icarus" in str(cocotb.SIM_NAME).lower() else random.Random(traffic.seed)
        self._ports = {stream: payload_ports(inputs, stream) for stream in job.sources}
        self._sources = {
            stream: StreamSource(dut, stream, ports, pauses(self._rng, traffic.idle))
            for stream, ports in self._ports.items()
        }
        self._sink_ports = payload_ports(outputs, OUTPUT_STREAM)
        stalls, waits = pauses(self._rng, traffic.stall), pauses(self._rng, traffic.wait)
        self._sink = StreamSink(dut, OUTPUT_STREAM, self._sink_ports, stalls, waits)
        self._tasks: list[Task[None]] = []
        self._received: list[Transfer] = []
        self._failure: ProtocolError | None = None

    async def restart(self) -> None:
        """One cycle of reset, with the inputs left as they were, and then the job from its beginning."""
        for task in self._tasks:
            task.cancel()
        self._dut.rst.value = 1
        await RisingEdge(self._dut.clk)
        self._dut.rst.value = 0
        self._received = []
        drivers = [source.send(self._transfers(name), self._noise) for name, source in self._sources.items()]
        self._tasks = [cocotb.start_soon(self._guard(each)) for each in (*drivers, self._sink.receive(self._received))]

    async def reach_mid_flight(self) -> None:
        name = self._job.sources[-1]
        target = self._rng.randint(1, min(40, self._job.transfers[name]))
        await self._wait(lambda: self._sources[name].sent >= target)
        await ClockCycles(self._dut.clk, self._rng.randint(1, 6))

    async def finish(self) -> int:
        """The cycles up to the last output."""
        expected = self._job.transfers[OUTPUT_STREAM]
        cycles = await self._wait(lambda: len(self._received) >= expected)
        quiet = iter(range(QUIET_CYCLES, -1, -1))
        await self._wait(lambda: not next(quiet))
        if len(self._received) > expected:
            raise ProtocolError(f"{len(self._received)} outputs came, but only {expected} were due")
        for name, size in self._sink_ports.items():
            values = b"".join(transfer[name].to_bytes(size, "little") for transfer in self._received)
            Path(f"{name}.bin").write_bytes(values)
        return cycles

    async def _guard(self, driver: Any) -> None:
        try:
            await driver
        except ProtocolError as error:
            self._failure = self._failure or error

    async def _wait(self, finished: Callable[[], bool]) -> int:
        cycles, moved, last_move, reported = 0, 0, 0, time.monotonic()
        while True:
            # Mid-cycle, when the drivers have dealt with the rising edge.
            await self._dut.clk.falling_edge
            if self._failure:
                raise self._failure
            if finished():
                return cycles
            cycles += 1
            if (count := len(self._received) + sum(source.sent for source in self._sources.values())) != moved:
                moved, last_move = count, cycles
            if cycles - last_move > self._job.patience:
                raise ProtocolError(f"the unit hangs at cycle {last_move}")
            if time.monotonic() - reported > 0.5:
                reported = time.monotonic()
                print("progress", len(self._received), flush=True)

    def _transfers(self, stream: str) -> Iterator[Transfer | None]:
        fed, fed_from = self._job.feedback or ("", "")
        values = {name: self._job.values[name] for name in self._ports[stream]}
        for n in range(self._job.transfers[stream]):
            transfer = {name: int.from_bytes(rows[n % len(rows)], "little") for name, rows in values.items()}
            if fed in values and (earlier := n - len(values[fed])) >= 0:
                while len(self._received) <= earlier:
                    yield None
                transfer[fed] = self._received[earlier][fed_from]
            yield transfer


@cocotb.test()
async def play(dut: Any) -> None:
    setup = json.loads(Path("player.json").read_text())
    traffic = Traffic(**setup["traffic"])
    player = Player(dut, Job.load(Path(), setup["inputs"]), traffic, setup["inputs"], setup["outputs"])
    Clock(dut.clk, 10, unit="ns").start(start_high=False)
    try:
        await player.restart()
        for _ in range(traffic.resets):
            await player.reach_mid_flight()
            await player.restart()
        print("cycles", await player.finish(), flush=True)
    except ProtocolError as error:
        print("error:", error, flush=True)
        raise
