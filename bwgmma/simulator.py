"""The RTL as a backend."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bwgmma.arguments import one_of
from bwgmma.backend import Backend, Conversion, Model
from bwgmma.model.config import (
    LONGEST_ROW,
    TILE_K,
    TILE_M,
    TILE_N,
    ConvertConfig,
    DotConfig,
    MmaConfig,
    SoftmaxConfig,
    UnitConfig,
)
from bwgmma.model.formats import CONVERTER_FORMATS, Format
from bwgmma.progress import Progress
from bwgmma.tb import operations
from bwgmma.tb.simulation import SIMULATORS, Simulation

TRANSFERS = 1 << 20  # In one run of the simulator.


class Simulator(Backend):
    """The RTL on `verilator` or `icarus`. `cycles` counts the clock cycles of all calls so far."""

    def __init__(
        self, name: str = "verilator", *, dot_units: int = 16, lanes: int = 4, progress: bool = True
    ) -> None:
        super().__init__(progress=progress)
        self.name = one_of("the simulator", name, SIMULATORS)
        self.cycles = 0
        self._array = MmaConfig(dot_units)
        self._softmax = SoftmaxConfig(lanes, LONGEST_ROW)
        self._converter = ConvertConfig(1 << lanes.bit_length() - 1)

    @property
    def macs_per_cycle(self) -> int:
        return self._array.macs_per_cycle

    @contextmanager
    def _running(self, operation: str, config: UnitConfig) -> Iterator[tuple[Simulation, Progress]]:
        simulation = Simulation(config, self.name)
        simulation.build()
        with self._progress(operation) as progress:
            simulation.on_progress = progress.report
            yield simulation, progress
        self.cycles += simulation.cycles

    def convert(self, x: np.ndarray, how: Conversion, random: np.ndarray | None) -> np.ndarray:
        config = self._converter
        if how.fmt not in config.formats:
            config = dataclasses.replace(config, formats=CONVERTER_FORMATS)
        codes = np.empty(len(x), how.fmt.code_dtype)
        with self._running("convert", config) as (simulation, progress):
            for part in progress.pieces(len(x), TRANSFERS):
                codes[part] = operations.run_convert(
                    simulation,
                    x[part],
                    how.fmt,
                    how.rounding,
                    how.saturate,
                    random=None if random is None else random[part],
                    seed=how.seed,
                    offset=how.offset + part.start,
                )
        return codes

    def softmax(self, scores: np.ndarray, fmt: Format, scale: float, out_exponent: int) -> np.ndarray:
        codes = np.empty(scores.shape, fmt.code_dtype)
        with self._running("softmax", self._softmax) as (simulation, progress):
            for rows in progress.pieces(len(scores), TRANSFERS // scores.shape[1]):
                group = operations.SoftmaxRows(scores[rows], fmt, scale, out_exponent)
                [codes[rows]] = operations.run_softmax(simulation, [group])
        return codes

    def dot(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        d = np.empty_like(c)
        with self._running("dot", DotConfig()) as (simulation, progress):
            for rows in progress.pieces(len(c), TRANSFERS * TILE_K // a.shape[1]):
                d[rows] = operations.run_dot(simulation, a[rows], b[rows], c[rows])
        return d

    def gemm(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        batch, m, n = c.shape
        per_strip = TILE_M * -(-n // TILE_N) * -(-a.shape[2] // TILE_K)
        d = np.empty(c.shape, c.dtype)
        with self._running("gemm", self._array) as (simulation, progress):
            for some in progress.pieces(batch, TRANSFERS // (per_strip * -(-m // TILE_M))):
                for rows in progress.pieces(m, max(TRANSFERS // per_strip, 1) * TILE_M):
                    d[some, rows] = operations.run_gemm(simulation, a[some, rows], b[some], c[some, rows])
        return d


BACKENDS = (Model.name, *SIMULATORS)


def backend_of(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    return Model() if one_of("backend", backend, BACKENDS) == Model.name else Simulator(backend)
