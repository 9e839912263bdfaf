"""The tile's RTL in a running simulator. Its clock stands still between exchanges."""

import contextlib
import dataclasses
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Reply, Request
from bwgmma.model.timing.memories import IDEAL, Timing
from bwgmma.rtl.export.design import Design
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.launch import Launch, Probes, complaint
from bwgmma.tb.sim.tile.protocol import PATIENCE, Order, Outcome, memory_arguments
from bwgmma.tb.sim.traffic import Traffic
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import temporary_folder

HOST = Path(__file__).with_name("host.cpp")
EXIT_SECONDS = 60


class TileLink:
    """A context manager. `activity` gathers (cycle, a bit for each engine at work) at each change, if `traces`.
    `fetches` gathers (cycle, address) whenever the tile begins to ask for a read from a `watched` address.

    cocotb drives the tile on Icarus, or with `cocotb`; otherwise a C++ loop does. Without
    `traffic`, memory keeps to its `timing` and nothing else ever waits. After `patience` cycles without a transfer,
    the tile counts as hung.

    `answer_cycles` and `bus_cycles` say when the last reply's parts came, and `now` when it ended. Like the times in
    the file `waves`, they count from power-up, with resets.
    """

    def __init__(
        self,
        config: TileConfig,
        simulator: str,
        memory: GlobalMemory,
        *,
        traffic: Traffic = Traffic(),  # noqa: B008
        cocotb: bool = False,
        language: str = "2005",
        probes: Probes = Probes(),  # noqa: B008
        traces: bool = False,
        watched: range = range(0),
        design: Design | None = None,
        timing: Timing = IDEAL,
        patience: int = PATIENCE,
    ) -> None:
        self.config, self.cycles = config, 0
        self.now = 0
        self.answer_cycles: list[int] = []
        self.bus_cycles: list[int] = []
        self.activity: list[tuple[int, int]] = []
        self.fetches: list[tuple[int, int]] = []
        self._watched = [watched.start, watched.stop]
        self.design = design or design_of(config)
        self._memory, self._traffic, self._traces = memory, traffic, traces
        self._timing, self._patience = timing, patience
        main = None if cocotb or simulator == "icarus" else HOST
        if not main and traffic.stall and timing != IDEAL:
            raise ValueError(f"with stalls, cocotb's memory is cocotbext-axi's, which cannot be timed as {timing.name}")
        self._launch = Launch(self.design, simulator, main, "bwgmma.tb.sim.tile.cocotb_host", language, probes)
        self._program, self.waves = self._launch.program(), self._launch.waves_file()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(temporary_folder())
            stack.callback(self._launch.keep_records, self._folder)
            (their_orders, orders), (outcomes, their_outcomes) = os.pipe(), os.pipe()
            self._outcomes = stack.enter_context(os.fdopen(outcomes, "rb", buffering=0))
            try:
                arguments = self._prepare(their_orders, their_outcomes) + self._launch.plusargs(self._traffic.seed)
                log = stack.enter_context((self._folder / "log").open("wb"))
                pipes = (their_orders, their_outcomes)
                self._process = stack.enter_context(
                    process.started([*self._program, *arguments], self._folder, self._launch.environment(), log, pipes)
                )
            finally:
                os.close(their_orders)
                os.close(their_outcomes)
            self._orders = stack.enter_context(os.fdopen(orders, "wb", buffering=0))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        try:
            self._orders.close()
            if error is None or (self.waves and isinstance(error, SimulationError)):  # It may have records to finish.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(EXIT_SECONDS)
        finally:
            self._stack.__exit__(kind, error, traceback)

    def _prepare(self, orders: int, outcomes: int) -> list[str]:
        """Tells the host its task. Returns its arguments."""
        traffic, ranges = self._traffic, [[each.start, each.stop] for each in self._memory.ranges]
        if self._launch.main:
            stalls = [round(256 * traffic.stall), traffic.seed % 2**30]
            words = [orders, outcomes, self._patience, int(self._traces), *self._watched, *stalls]
            return [*map(str, words), *memory_arguments(self._memory, self._timing)]
        setup = {"orders": orders, "outcomes": outcomes, "memory": self._memory.path, "ranges": ranges}
        options = {"traces": self._traces, "watched": self._watched, "patience": self._patience}
        options |= {"traffic": dataclasses.asdict(traffic), "timing": dataclasses.asdict(self._timing)}
        (self._folder / "host.json").write_text(json.dumps(setup | options))
        return []

    def exchange(
        self, requests: Sequence[Request], *, answers: int = 0, cycles: int = 0, reset: bool = False, most: int = 0
    ) -> Reply:
        """With `most`, it is an error to take more cycles than that, even if transfers go on."""
        order = Order(len(requests), answers, cycles, reset, most)
        message = memoryview(np.array(order, "<u4").tobytes() + np.array(requests, "<u4").tobytes())
        with contextlib.suppress(BrokenPipeError):  # Reading will say why.
            while message:
                message = message[self._orders.write(message) :]
        outcome = Outcome(*self._read(1, len(Outcome._fields))[0])
        answered, transfers = self._read(outcome.answers, 5), self._read(outcome.transfers, 3)
        self.now = outcome.now
        self.answer_cycles, self.bus_cycles = ([row[-1] for row in rows] for rows in (answered, transfers))
        reply = Reply(
            answers=[tuple(row[:-1]) for row in answered],
            bus=[value if ok else None for ok, value, _ in transfers],
            cycles=outcome.cycles,
            interrupt=bool(outcome.interrupt),
            busy=bool(outcome.busy),
        )
        self.activity += [(self.cycles + cycle, bits) for cycle, bits in self._read(outcome.changes, 2)]
        self.fetches += [(self.cycles + cycle, address) for cycle, address in self._read(outcome.fetches, 2)]
        self.cycles += outcome.cycles
        return reply

    def _read(self, rows: int, columns: int) -> list[list[int]]:
        data = bytearray()
        while len(data) < 4 * rows * columns:
            process.wait_for_output(str(self._launch), self._outcomes)
            if not (chunk := self._outcomes.read(4 * rows * columns - len(data))):
                raise SimulationError(f"{self._launch}: {self._last_words()}")
            data += chunk
        return np.frombuffer(data, "<u4").reshape(rows, columns).tolist()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        lines = (self._folder / "log").read_text(errors="replace").splitlines()
        return complaint(lines) or f"it ended early: {process.likely_cause(lines)}"
