"""Forward passes on the RTL. One simulator and one memory serve a whole sequence."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bwgmma.backends.rtl import Simulator
from bwgmma.model.config import TILE_M
from bwgmma.model.profiles import Product
from bwgmma.model.tile.jobs import WORDS_A_FRAGMENT
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.networks.language.chain import Chain
from bwgmma.networks.language.steps import Task
from bwgmma.networks.language.timeline import Timing, job_times
from bwgmma.programs.compiler import program_of
from bwgmma.progress import Progress
from bwgmma.tb.sim.tile.link import TileLink


@dataclass(frozen=True)
class OnTile:
    simulator: Simulator
    chain: Chain
    memory: GlobalMemory
    link: TileLink

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, simulator: Simulator, product: Product, first: list[Task], rows: np.ndarray, capacity: int
    ) -> Iterator["OnTile"]:
        config = simulator.tile_for([product])
        chain = Chain(config, first, rows, capacity)
        with chain.image.load() as memory, simulator.linked(config, memory, traces=True) as link:
            simulator.macs_per_cycle = config.dot_units * product.rule.group
            yield cls(simulator, chain, memory, link)

    def run(self, tasks: list[Task], rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, Timing]:
        """The logits for these rows of the embedding. The tile is started once."""
        owners, jobs = map(list, zip(*self.chain.jobs(tasks), strict=True))
        self.chain.write_rows(self.memory, rows)
        start = self.chain.write_jobs(self.memory, jobs)
        # The array works on whole strips.
        macs = sum(step.macs(tokens) / len(tokens) * -(-len(tokens) // TILE_M) * TILE_M for step, tokens, _ in tasks)
        counters, activity = self.simulator.run(self.link, start, progress, macs / self.simulator.macs_per_cycle)
        fetch = min(len(job.field_names()) + len(program_of(type(job)).words) // WORDS_A_FRAGMENT for job in jobs)
        times = job_times(owners, activity, counters["cycles"], fetch + self.simulator.timing.latency)
        return self.chain.read_logits(self.memory, tasks[-1]), Timing(counters["cycles"], counters, times)
