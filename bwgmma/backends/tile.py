"""What the backends that count cycles share: the choice of a build for each job, and the running totals."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

from bwgmma.arguments import one_of
from bwgmma.backends.backend import Backend, RunTime
from bwgmma.graph.graph import Graph
from bwgmma.graph.jobs import LONE_UNIT_JOBS, AnyJob, Convert, Softmax, operands_of, products_of
from bwgmma.images.graphs import StoredGraph, linked
from bwgmma.images.reading import StoredImage
from bwgmma.linker.link import Linked, link
from bwgmma.model import profiles
from bwgmma.model.builds import PRESETS, UnitConfig
from bwgmma.model.config import LONGEST_ROW, ConvertConfig, DotConfig, SoftmaxConfig
from bwgmma.model.dot.scales import require_buildable_scales
from bwgmma.model.formats import CONVERTER_FORMATS, FP32
from bwgmma.model.profiles import Product, Profile, ScaleFormat
from bwgmma.model.quantization import Quantization
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.registers import ARRAY_IDLE, COUNTERS
from bwgmma.model.timing.memories import IDEAL, timing_of
from bwgmma.programs.layout import Target
from bwgmma.programs.linear.record import runs_layers

FULL_CONVERTER = ConvertConfig(formats=CONVERTER_FORMATS, sources=CONVERTER_FORMATS, scales=True, packing=True)


class TileBackend(Backend):
    """`cycles` and the tile's `counters` add up over all calls.

    `tile` is a `TileConfig` or a preset's name. Without it each call gets the default tile, with `dot_units` and
    `lanes` if given, and just the formats that it needs. `memory` names what answers the tile's bus, and `latency`
    replaces that memory's own.
    """

    def __init__(
        self,
        *,
        tile: TileConfig | str | None = None,
        dot_units: int | None = None,
        lanes: int | None = None,
        memory: str = IDEAL.name,
        latency: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__(progress=progress)
        self.cycles: int = 0
        self.counters = Counter[str]()
        self.timing, self._is_pinned = timing_of(memory, latency), tile is not None
        sizes = {key: value for key, value in (("dot_units", dot_units), ("lanes", lanes)) if value is not None}
        self._tile, self._lanes = dataclasses.replace(tile_of(tile), **sizes), lanes or SoftmaxConfig().lanes
        self.has_vector_unit = runs_layers(self._tile)
        self.macs_per_cycle = self._tile.array.macs_per_cycle  # The peak for the last product's formats.

    def link(self, *graphs: Graph) -> Linked:
        if stored := [graph for graph in graphs if isinstance(graph, StoredGraph)]:
            return linked(stored, Target(self.tile_for_image(stored[0].image), self.timing))
        jobs = [operation.job for graph in graphs for operation in graph.operations]
        config = self._tile_for(jobs)
        if products := [product for job in jobs for product in products_of(job)]:
            self.macs_per_cycle = config.dot_units * products[0].rule.group
        return link(graphs, Target(config, self.timing))

    @property
    def pinned_tile(self) -> TileConfig | None:
        return self._tile if self._is_pinned else None

    def tile_for_image(self, image: StoredImage) -> TileConfig:
        """Raises ValueError if the image is for another tile."""
        tile = self._tile
        if not self._is_pinned:
            tile = dataclasses.replace(tile, tmem_kib=image.tmem_kib, smem_kib=image.smem_kib)
        image.check_tile(tile)
        self.macs_per_cycle = tile.dot_units * profiles.EXACT.group
        return tile

    def count(self, timing: RunTime) -> None:
        self.cycles += timing.cycles
        self.counters.update(timing.counters)

    def _lone_unit_for(self, job: AnyJob) -> UnitConfig:
        if isinstance(job, Softmax):
            return SoftmaxConfig(self._lanes, LONGEST_ROW)
        if isinstance(job, Convert):
            how, plain = job.how, ConvertConfig()
            is_plain = how.fmt in plain.formats and how.source == FP32 and job.scales is None and not how.blocks
            return dataclasses.replace(plain if is_plain else FULL_CONVERTER, lanes=self._lanes)
        self.macs_per_cycle = products_of(job)[0].rule.group
        return self._dot_for([job])

    def _tile_for(self, jobs: Sequence[AnyJob]) -> TileConfig:
        dot = self._dot_for(jobs)
        sparse = any(operands and operands.positions is not None for operands in map(operands_of, jobs))
        if self._is_pinned:
            if sparse and not self._tile.sparse:
                raise ValueError("this tile was built without sparsity")
            return self._tile
        config = dataclasses.replace(self._tile, dot=dot, sparse=sparse, reset_format=None)
        targets = {job.how.fmt for job in jobs if isinstance(job, Quantization)}
        return config if targets <= {*config.converter.formats} else dataclasses.replace(config, convert_all=True)

    def _dot_for(self, jobs: Sequence[AnyJob]) -> DotConfig:
        needs: dict[tuple[Product, ScaleFormat | None], None] = {}  # In their order, which names the build.
        for job in jobs:
            operands, scales = operands_of(job), None
            if operands and operands.scales:
                scales = ScaleFormat.of(operands.scales[0])
                require_buildable_scales(products_of(job)[0], scales, operands.scale_block)
            needs |= dict.fromkeys((product, scales) for product in products_of(job))
        if needs and not self._is_pinned:
            return smallest_dot([product for product, _ in needs], scales=any(each is not None for _, each in needs))
        built = self._tile.dot
        for product, scales in needs:
            if built.product(product.a, product.b, product.c, product.saturate) != product or (
                scales is not None and scales not in built.scale_formats(product.a)
            ):
                wanted = f"{'scaled ' * (scales is not None)}{product.a.name} x {product.b.name} + {product.c.name}"
                raise ValueError(f"this tile was built without {wanted} under {product.rule.name}")
        return built


def tile_of(tile: TileConfig | str | None) -> TileConfig:
    return tile if isinstance(tile, TileConfig) else PRESETS[one_of("tile", tile or "default", PRESETS)]


def runs_on_lone_units(graphs: Iterable[Graph]) -> bool:
    return all(isinstance(operation.job, LONE_UNIT_JOBS) for graph in graphs for operation in graph.operations)


def smallest_dot(products: Sequence[Product], *, scales: bool = False) -> DotConfig:
    """The build that has just these products."""
    rules = {fmt: product.rule for product in products for fmt in (product.a, product.b)}
    accumulators = {FP32 if product.c.is_integer else product.c for product in products}
    # With the profile that a user would name, it shares that build in the cache.
    named = next((each for each in profiles.PROFILES.values() if rules.items() <= dict(each.rules).items()), None)
    return DotConfig(tuple(rules), named or Profile("mixed", tuple(rules.items())), tuple(accumulators), scales)


def counters_at(cycles: int, readings: Iterable[int | None]) -> dict[str, int]:
    """The counters at the end of a run. Two of them went on counting while they were being read."""
    counts = {name: value or 0 for name, value in zip(COUNTERS, readings, strict=True)}
    busy_or_held_up = sum(counts[name] for name in ("array_busy", *ARRAY_IDLE) if name != "array_no_work")
    return counts | {"cycles": cycles, "array_no_work": cycles - busy_or_held_up}
