"""The RTL as a backend. GEMM and attention run on the tile, and the rest on the lone units."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bwgmma.arguments import one_of, truth
from bwgmma.backends.model import Backend, Codes, Converted, Model, convert_in_pieces
from bwgmma.model import profiles
from bwgmma.model.attention import Attention
from bwgmma.model.builds import PRESETS, UnitConfig
from bwgmma.model.config import LONGEST_ROW, TILE_K, TILE_M, TILE_N, ConvertConfig, DotConfig, SoftmaxConfig
from bwgmma.model.convert import Conversion
from bwgmma.model.dot.scales import require_buildable_scales
from bwgmma.model.formats import CONVERTER_FORMATS, FP32, Format
from bwgmma.model.linear import Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product, Profile, ScaleFormat
from bwgmma.model.quantization import Quantization
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import FAULTS, Fault
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import ACKNOWLEDGE_JOB, ARRAY_IDLE, COUNTERS, REGISTERS, ZERO_COUNTERS, address_of
from bwgmma.model.tile.requests import Request, bus_read, bus_write, issue
from bwgmma.model.timing.memories import IDEAL, timing_of
from bwgmma.programs.attention.record import attention_program
from bwgmma.programs.gemm.record import gemm_program
from bwgmma.programs.layout import Program
from bwgmma.programs.linear.record import linear_program
from bwgmma.programs.quantize.record import quantize_programs
from bwgmma.progress import Progress
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim import operations
from bwgmma.tb.sim.launch import SIMULATORS
from bwgmma.tb.sim.simulation import Simulation
from bwgmma.tb.sim.tile.link import TileLink
from bwgmma.tb.sim.tile.protocol import PATIENCE

TRANSFERS = 1 << 20  # In one run of a lone unit.
OPERATIONS = 1 << 18  # In one job.
CYCLES_AT_ONCE = {"verilator": 8192, "icarus": 64}
LATENCIES_OF_PATIENCE = 1000  # The array can wait for that many bursts, one after another.
WATCHED = ("array_busy", "vector_busy")
FULL_CONVERTER = ConvertConfig(formats=CONVERTER_FORMATS, sources=CONVERTER_FORMATS, scales=True, packing=True)


def smallest_dot(products: Iterable[Product], *, scales: bool = False) -> DotConfig:
    """The build that has just these products."""
    products = list(products)
    rules = {fmt: product.rule for product in products for fmt in (product.a, product.b)}
    accumulators = {FP32 if product.c.is_integer else product.c for product in products}
    # With the profile that a user would name, it shares that build in the cache.
    named = next((each for each in profiles.PROFILES.values() if rules.items() <= dict(each.rules).items()), None)
    return DotConfig(tuple(rules), named or Profile("mixed", tuple(rules.items())), tuple(accumulators), scales)


class Simulator(Backend):
    """The RTL on `verilator` or `icarus`. `cycles` and the tile's `counters` add up over all calls.

    `tile` is a `TileConfig` or a preset's name. Without it each call gets the default tile, with `dot_units`
    and `lanes` if given, and just the formats that it needs. With `trace`, `activity` records the engines.
    `memory` names what answers the tile's bus, and `latency` replaces that memory's own.
    """

    def __init__(
        self,
        name: str = "verilator",
        *,
        tile: TileConfig | str | None = None,
        dot_units: int | None = None,
        lanes: int | None = None,
        memory: str = IDEAL.name,
        latency: int | None = None,
        trace: bool = False,
        progress: bool = True,
    ) -> None:
        super().__init__(progress=progress)
        self.name = one_of("the simulator", name, SIMULATORS)
        self.cycles, self.counters = 0, Counter[str]()
        self.activity: list[tuple[int, int]] = []
        self._is_pinned, self._traces = tile is not None, truth("trace", trace)
        self.timing = timing_of(memory, latency)
        base = tile if isinstance(tile, TileConfig) else PRESETS[one_of("tile", tile or "default", PRESETS)]
        sizes = {key: value for key, value in (("dot_units", dot_units), ("lanes", lanes)) if value is not None}
        self._tile, self._lanes = dataclasses.replace(base, **sizes), lanes or SoftmaxConfig().lanes
        self.macs_per_cycle = self._tile.array.macs_per_cycle  # The peak for the last product's formats.

    @contextmanager
    def _running(self, operation: str, config: UnitConfig) -> Iterator[tuple[Simulation, Progress]]:
        simulation = Simulation(config, self.name)
        simulation.build()
        with self._progress(operation) as progress:
            simulation.on_progress = progress.report
            yield simulation, progress
        self.cycles += simulation.cycles

    def convert(self, codes: Codes, how: Conversion, random: np.ndarray | None, scales: np.ndarray | None) -> Converted:
        is_plain = how.fmt in ConvertConfig().formats and how.source == FP32 and scales is None and not how.blocks
        config = dataclasses.replace(ConvertConfig() if is_plain else FULL_CONVERTER, lanes=self._lanes)
        with self._running("convert", config) as (simulation, progress):
            run = functools.partial(operations.run_convert, simulation)
            return convert_in_pieces(run, progress.pieces(len(codes), TRANSFERS), codes, how, random, scales)

    def softmax(self, scores: np.ndarray, fmt: Format, scale: float, out_exponent: int) -> np.ndarray:
        codes = np.empty(scores.shape, fmt.code_dtype)
        with self._running("softmax", SoftmaxConfig(self._lanes, LONGEST_ROW)) as (simulation, progress):
            for rows in progress.pieces(len(scores), TRANSFERS // scores.shape[1]):
                group = operations.SoftmaxRows(scores[rows], fmt, scale, out_exponent)
                [codes[rows]] = operations.run_softmax(simulation, [group])
        return codes

    def _dot_for(self, products: list[Product], operands: Matrices | None = None) -> DotConfig:
        scales = operands.scales if operands else None
        if operands and scales:
            require_buildable_scales(products[0], ScaleFormat.of(scales[0]), operands.scale_block)
        needed = smallest_dot(products, scales=bool(scales))
        if not self._is_pinned:
            return needed
        built = self._tile.dot
        for product in products:
            if built.product(product.a, product.b, product.c, product.saturate) != product or (
                scales and ScaleFormat.of(scales[0]) not in built.scale_formats(product.a)
            ):
                wanted = f"{'scaled ' * bool(scales)}{product.a.name} x {product.b.name} + {product.c.name}"
                raise ValueError(f"this tile was built without {wanted} under {product.rule.name}")
        return built

    def dot(self, operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
        d = np.empty_like(c)
        with self._running("dot", self._dot_for([product], operands)) as (simulation, progress):
            for some in progress.pieces(len(c), TRANSFERS * product.rule.group // operands.a.shape[2]):
                d[some] = operations.run_dot(simulation, operands.part(some), c[some], product)
        self.macs_per_cycle = product.rule.group
        return d

    def tile_for(self, products: list[Product], operands: Matrices | None = None) -> TileConfig:
        dot, sparse = (self._dot_for(products, operands), operands is not None and operands.positions is not None)
        if not self._is_pinned:
            return dataclasses.replace(self._tile, dot=dot, sparse=sparse, reset_format=None)
        if sparse and not self._tile.sparse:
            raise ValueError("this tile was built without sparsity")
        return self._tile

    def gemm(self, operands: Matrices, c: np.ndarray | None, product: Product) -> np.ndarray:
        config = self.tile_for([product], operands)
        (batch, m, k), n = operands.a.shape, operands.b.shape[2]
        d = np.empty((batch, m, n), product.c.dtype)
        with self._progress("gemm") as progress:
            for part in _parts(progress, batch, m, n, k):
                some, addend = operands.part(*part), None if c is None else c[part]
                program = gemm_program(config, some, addend, product, short_bursts=self.timing.name == IDEAL.name)
                work = -(-d[part].size * k // (config.dot_units * product.rule.group))
                [d[part]] = self._execute(config, [program], progress, work)
        self.macs_per_cycle = config.dot_units * product.rule.group
        return d

    def attention(self, job: Attention) -> np.ndarray:
        config = self.tile_for([job.scores, job.values])
        heads, queries, width = job.q.shape
        out = np.empty((heads, queries, job.v.shape[2]), np.float32)
        with self._progress("attention") as progress:
            for part in _parts(progress, heads, queries, job.k.shape[1], width + job.v.shape[2]):
                macs = out[part][..., 0].size * job.k.shape[1] * (width + job.v.shape[2])
                work = -(-macs // (config.dot_units * job.scores.rule.group))
                [out[part]] = self._execute(config, [attention_program(config, job.part(*part))], progress, work)
        self.macs_per_cycle = config.dot_units * job.scores.rule.group
        return out

    def linear(self, job: Linear) -> np.ndarray:
        (m, n), y = job.sums_shape, np.empty(job.shape, job.result.dtype)
        k = job.source.a.shape[2] if isinstance(job.source, Matrices) else 0
        config = self.tile_for([job.product]) if k else self._tile
        if job.result.bits == 8 and job.result not in config.converter.formats:
            raise ValueError(f"this tile's converter was built without {job.result.name}")
        with self._progress("gemm") as progress:
            for _, rows in _parts(progress, 1, m, n, max(k, 1)):
                work = -(-len(y[rows]) * n * k // (config.dot_units * job.product.rule.group))
                [y[rows]] = self._execute(config, [linear_program(config, job.rows(rows))], progress, work)
        if k:
            self.macs_per_cycle = config.dot_units * job.product.rule.group
        return y

    def quantize(self, job: Quantization) -> tuple[np.ndarray, np.ndarray]:
        lacks_format = job.how.fmt not in self._tile.converter.formats
        config = (
            dataclasses.replace(self._tile, convert_all=True) if lacks_format and not self._is_pinned else self._tile
        )
        with self._progress("quantize") as progress:
            [codes], [scales] = self._execute(config, quantize_programs(config, job), progress, 0)
        return codes, scales

    def _execute(
        self, config: TileConfig, results: Sequence[Program], progress: Progress, work: int
    ) -> list[np.ndarray]:
        with results[0].image.load() as memory, self.linked(config, memory) as link:
            self.run(link, results[0].start, progress, work)
            return [each.read_result(memory) for each in results]

    def linked(self, config: TileConfig, memory: GlobalMemory, *, traces: bool = False) -> TileLink:
        return TileLink(config, self.name, memory, traces=traces or self._traces, timing=self.timing)

    def run(
        self, link: TileLink, start: Request, progress: Progress, work: float
    ) -> tuple[dict[str, int], list[tuple[int, int]]]:
        """The counters and the activity from a chain's start until its results have landed.

        `work` is the array's share of the cycles. A link can run one chain after another.
        """
        if link.cycles:
            link.exchange([bus_write(address_of("control"), ZERO_COUNTERS | ACKNOWLEDGE_JOB)])
        began = last_change = link.cycles
        # This answers once the job has ended, however long the looks at its progress take.
        answers, seen = link.exchange([start, issue("read_register", REGISTERS["cycles"].offset)]).answers, []
        while not answers:
            answers += link.exchange([], cycles=CYCLES_AT_ONCE[self.name]).answers
            answers += (look := link.exchange([bus_read(address_of(name)) for name in WATCHED])).answers
            if look.bus != seen:
                seen, last_change = look.bus, link.cycles
            elif link.cycles - last_change > PATIENCE + LATENCIES_OF_PATIENCE * self.timing.latency:
                raise SimulationError(f"the tile hangs at cycle {last_change:,}")
            progress.report(min((look.bus[0] or 0) / max(work, 1), 1))
        cycles, names = answers[0][0], ("job_fault", "job_fault_place", *COUNTERS)
        fault, place, *counts = link.exchange([bus_read(address_of(name)) for name in names]).bus
        if fault:
            raise SimulationError(f"the tile faulted at word {place} of its job: {FAULTS[Fault(fault)]}")
        counters, activity = counters_at(cycles, counts), [(cycle - began, bits) for cycle, bits in link.activity]
        link.activity.clear()
        if self._traces:
            self.activity += [(self.cycles + cycle, bits) for cycle, bits in activity]
        self.cycles += cycles
        self.counters.update(counters)
        return counters, activity


def _parts(progress: Progress, batch: int, m: int, n: int, k: int) -> Iterator[tuple[slice, slice]]:
    """Members of the batch and rows, few enough for one job."""
    per_strip = -(-n // TILE_N) * -(-k // TILE_K)
    for some in progress.pieces(batch, OPERATIONS // (per_strip * -(-m // TILE_M))):
        for rows in progress.pieces(m, max(OPERATIONS // per_strip, 4) * TILE_M):
            yield some, rows


def counters_at(cycles: int, readings: Iterable[int | None]) -> dict[str, int]:
    """The counters at the end of a run. Two of them went on counting while they were being read."""
    counts = {name: value or 0 for name, value in zip(COUNTERS, readings, strict=True)}
    busy_or_held_up = sum(counts[name] for name in ("array_busy", *ARRAY_IDLE) if name != "array_no_work")
    return counts | {"cycles": cycles, "array_no_work": cycles - busy_or_held_up}


BACKENDS = (Model.name, *SIMULATORS)


def backend_of(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    return Model() if one_of("backend", backend, BACKENDS) == Model.name else Simulator(backend)
