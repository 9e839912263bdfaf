"""The tile's RTL in a running simulator. Its clock stands still between exchanges."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Reply, Request
from bwgmma.rtl.design import Design
from bwgmma.tb import process, verilator
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.tile.protocol import PATIENCE, READ_LATENCY, Order, Outcome
from bwgmma.tb.traffic import Traffic

HOST = Path(__file__).with_name("host.cpp")
EXIT_SECONDS = 60


class TileLink:
    """A context manager. `activity` gathers (cycle, a bit for each engine at work) at each change, if `traces`.

    cocotb drives the tile on Icarus, with `waves`, or with `cocotb`; otherwise a C++ loop does. Without
    `traffic`, memory has a fixed latency and nothing else ever waits.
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
        waves: Path | None = None,
        traces: bool = False,
        design: Design | None = None,
    ) -> None:
        self.config, self.cycles = config, 0
        self.activity: list[tuple[int, int]] = []
        self._design = design or design_of(config)
        self._name, self._waves = f"{self._design.top} on {simulator}", waves
        self._simulator, self._memory, self._traffic, self._traces = simulator, memory, traffic, traces
        self._uses_cocotb = cocotb or simulator == "icarus" or bool(waves)
        if self._uses_cocotb:
            from bwgmma.tb import cocotb_launch

            self._command = cocotb_launch.command(self._design, simulator, language, bool(waves))
        else:
            self._command = [verilator.VerilatorBuild(self._design).link(HOST)]

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bwgmma-")))
            stack.callback(self._keep_waves)
            (their_orders, orders), (outcomes, their_outcomes) = os.pipe(), os.pipe()
            self._outcomes = stack.enter_context(os.fdopen(outcomes, "rb", buffering=0))
            try:
                arguments, env = self._prepare(their_orders, their_outcomes)
                log = stack.enter_context((self._folder / "log").open("wb"))
                pipes = (their_orders, their_outcomes)
                self._process = stack.enter_context(
                    process.started([*self._command, *arguments], self._folder, env, log, pipes)
                )
            finally:
                os.close(their_orders)
                os.close(their_outcomes)
            self._orders = stack.enter_context(os.fdopen(orders, "wb", buffering=0))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        with self._stack:
            self._orders.close()
            if error is None:  # It may have waveforms to finish.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(EXIT_SECONDS)

    def _prepare(self, orders: int, outcomes: int) -> tuple[list[str], dict[str, str] | None]:
        traffic, ranges = self._traffic, [[each.start, each.stop] for each in self._memory.ranges]
        power_up = verilator.power_up_arguments(traffic.seed) if self._simulator == "verilator" else []
        if not self._uses_cocotb:
            timing = [READ_LATENCY, PATIENCE, int(self._traces), round(256 * traffic.stall), traffic.seed % 2**30]
            words = [orders, outcomes, self._memory.path, *timing, *(limit for each in ranges for limit in each)]
            return [*map(str, words), *power_up], None
        from bwgmma.tb import cocotb_launch

        setup = {"orders": orders, "outcomes": outcomes, "memory": self._memory.path, "ranges": ranges}
        options = {"traces": self._traces, "traffic": dataclasses.asdict(traffic)}
        (self._folder / "host.json").write_text(json.dumps(setup | options))
        return power_up, cocotb_launch.environment(self._design.top, "bwgmma.tb.tile.cocotb_host", self._simulator)

    def exchange(self, requests: Sequence[Request], *, answers: int = 0, cycles: int = 0, reset: bool = False) -> Reply:
        order = Order(len(requests), answers, cycles, reset)
        message = memoryview(np.array(order, "<u4").tobytes() + np.array(requests, "<u4").tobytes())
        with contextlib.suppress(BrokenPipeError):  # Reading will say why.
            while message:
                message = message[self._orders.write(message) :]
        outcome = Outcome(*self._read(1, len(Outcome._fields))[0])
        reply = Reply(
            answers=[tuple(words) for words in self._read(outcome.answers, 4)],
            bus=[value if ok else None for ok, value in self._read(outcome.transfers, 2)],
            cycles=outcome.cycles,
            interrupt=bool(outcome.interrupt),
            busy=bool(outcome.busy),
        )
        self.activity += [(self.cycles + cycle, bits) for cycle, bits in self._read(outcome.changes, 2)]
        self.cycles += outcome.cycles
        return reply

    def _read(self, rows: int, columns: int) -> list[list[int]]:
        data = bytearray()
        while len(data) < 4 * rows * columns:
            process.wait_for_output(self._name, self._outcomes)
            if not (chunk := self._outcomes.read(4 * rows * columns - len(data))):
                raise SimulationError(f"{self._name}: {self._last_words()}")
            data += chunk
        return np.frombuffer(data, "<u4").reshape(rows, columns).tolist()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        lines = (self._folder / "log").read_text(errors="replace").splitlines()
        said = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return said[0] if said else f"it ended early: {process.likely_cause(lines)}"

    def _keep_waves(self) -> None:
        if self._waves:
            self._waves.parent.mkdir(parents=True, exist_ok=True)
            for dump in self._folder.glob("dump.*"):
                shutil.move(dump, f"{self._waves}{dump.suffix}")
