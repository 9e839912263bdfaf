"""Attention as a program for the tile: 16 queries against one block of keys at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bwgmma.model.attention import Attention
from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.matrices import pack, pad
from bwgmma.model.profiles import Product
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import FRAGMENT, MOST_KEYS, SMEM_BASE, STATE_BYTES
from bwgmma.model.tile.requests import issue
from bwgmma.programs.gemm import array_cycles, product_settings
from bwgmma.programs.layout import Image, Program
from bwgmma.programs.schedule import Schedule, Slots, slots_in

OPERAND, C_ROW = TILE_M * TILE_K, 4 * TILE_N
C_TILE = TILE_M * C_ROW
MASK_KEYS = 8 * FRAGMENT
# Copies of the scores, the output, P and Q, from the fastest choice to the smallest.
BUFFER_COUNTS = ((2, 2, 2, 2), (2, 2, 2, 1), (1, 2, 2, 2), (1, 2, 2, 1), (1, 1, 2, 1), (1, 1, 1, 1))


class Buffers(NamedTuple):
    scores: list[int]
    out: list[int]
    p: list[int]  # Each after its state.
    q: Slots
    masks: Slots


class Step(NamedTuple):
    head: int
    strip: int
    block: int
    keys: int
    last: bool
    owner: int  # Counts the strips of all heads.


def _allocate(config: TileConfig, chunks: int, q_tiles: int, out_tiles: int, mask_bytes: int) -> Buffers:
    """What is used at the same time goes to different regions of TMEM, if there is room for that."""
    for (scores, out, p, q), region in itertools.product(
        BUFFER_COUNTS, (config.tmem_bytes // config.regions, FRAGMENT)
    ):
        groups = [
            *[[2 * chunks * C_TILE]] * scores,
            [out_tiles * C_TILE] * out,
            [OPERAND] * (q * q_tiles) + [STATE_BYTES + chunks * OPERAND] * p + [mask_bytes] * q,
        ]
        starts, end = [], 0
        for sizes in groups:
            *own, end = itertools.accumulate(sizes, initial=-(-end // region) * region)
            starts.append(own)
        if end <= config.tmem_bytes:
            rest = starts[-1]
            q_slots, masks = Slots(rest[: q * q_tiles]), Slots(rest[-q:])
            return Buffers([each[0] for each in starts[:scores]], starts[-2], rest[q * q_tiles : -q], q_slots, masks)
    raise ValueError(
        f"blocks of {chunks * TILE_K} keys do not fit {config.tmem_kib} KiB of TMEM here; use a smaller block"
    )


class _Writer:
    def __init__(self, config: TileConfig, job: Attention) -> None:
        self._config, self._job = config, job
        self.schedule, self.image = Schedule(config), Image()
        (heads, self._queries, width), (_, self._keys, out_width) = job.q.shape, job.v.shape
        self._block = min(job.block, self._keys)
        if self._block > MOST_KEYS:
            raise ValueError(f"the tile takes blocks of up to {MOST_KEYS} keys, not {job.block}")
        self._chunks, self._blocks = -(-self._block // TILE_K), -(-self._keys // self._block)
        self._q_tiles, self._out_tiles = -(-width // TILE_K), -(-out_width // TILE_N)
        self._diagonal = self._keys if job.diagonal is None else job.diagonal

        def in_blocks(by_key: np.ndarray, multiple: int) -> np.ndarray:
            """Each block of the last axis filled up with zeros."""
            blocks = pad(by_key, self._block).reshape(*by_key.shape[:-1], self._blocks, self._block)
            return pad(blocks, multiple).reshape(*by_key.shape[:-1], -1)

        self._q = self.image.place(job.q, TILE_M, TILE_K)
        self._k = self.image.place(in_blocks(job.k.mT, TILE_K).mT, TILE_N, TILE_K)
        self._v = self.image.place(in_blocks(job.v.mT, TILE_K).mT, TILE_K, TILE_N)
        mask_row = -(-self._block // MASK_KEYS) * FRAGMENT
        self._mask = (
            None if job.mask is None else self.image.place(pack(in_blocks(job.mask, MASK_KEYS), 1), TILE_M, mask_row)
        )
        self.out = self.image.reserve((heads, self._queries, 4 * out_width), TILE_M, C_ROW)
        self._buffers = _allocate(
            config, self._chunks, self._q_tiles, self._out_tiles, TILE_M * mask_row * (job.mask is not None)
        )
        self._b = slots_in(SMEM_BASE, config.smem_bytes, OPERAND)
        # If K and V cannot stay in SMEM, two strips of queries share each pass over them.
        stays = self._blocks * self._chunks * (2 * self._q_tiles + self._out_tiles) <= len(self._b)
        self._together = 1 if stays else min(len(self._buffers.out), len(self._buffers.p))

    def write(self) -> None:
        """The array does the next scores before the last P V, which leaves softmax a whole step to finish."""
        waiting: tuple[Step, int, int] | None = None
        states: dict[int, int] = {}
        for n, step in enumerate(self._steps()):
            scores = self._buffers.scores[n % len(self._buffers.scores)]
            result = self._buffers.p[(n if self._together == 1 else step.owner) % len(self._buffers.p)]
            self._score(step, scores)
            if waiting and waiting[1] == result:
                waiting = self._accumulate(*waiting)
            self._softmax(step, scores, result, states.get(step.owner))
            states[step.owner] = result
            if waiting:
                self._accumulate(*waiting)
            waiting = step, result, self._buffers.out[step.owner % len(self._buffers.out)]
        if waiting:
            self._accumulate(*waiting)

    def _steps(self) -> Iterator[Step]:
        strips = -(-self._queries // TILE_M)
        for head, top in itertools.product(range(len(self._job.q)), range(0, strips, self._together)):
            for block, strip in itertools.product(range(self._blocks), range(top, min(top + self._together, strips))):
                # A strip that sees no key still gets one, masked, so that the tile writes its zeros.
                reach = min(max(min((strip + 1) * TILE_M, self._queries) + self._diagonal, 1), self._keys)
                if (left := reach - block * self._block) > 0:
                    yield Step(head, strip, block, min(left, self._block), left <= self._block, head * strips + strip)

    def _multiply(
        self, product: Product, a: int, b: int, c: int, *, zero: bool, a_buffer: int, transposed: int
    ) -> None:
        request, settings = issue("bwgmma_zero" if zero else "bwgmma", a, b, c), product_settings(product)
        cycles = array_cycles(self._config, product)
        self.schedule.add("array", cycles, request, (a_buffer, b), (c,), **settings, b_transposed=transposed)

    def _score(self, step: Step, scores: int) -> None:
        first = 2 * self._chunks * step.block
        for pair in _pairs(-(-step.keys // TILE_N)):
            for part, tile in itertools.product(range(self._q_tiles), pair):
                q = self._q.fetch(self.schedule, self._buffers.q, step.head, step.strip, part)
                k = self._k.fetch(self.schedule, self._b, step.head, first + tile, part)
                self._multiply(self._job.scores, q, k, scores + tile * C_TILE, zero=part == 0, a_buffer=q, transposed=1)

    def _softmax(self, step: Step, scores: int, result: int, previous: int | None) -> None:
        chunks = -(-step.keys // TILE_K)
        reads = [scores + tile * C_TILE for tile in range(2 * chunks)] + ([] if previous is None else [previous])
        diagonal = step.strip * TILE_M + self._diagonal - step.block * self._block
        settings = {
            "keys": step.keys,
            "diagonal": min(max(diagonal, -MOST_KEYS), MOST_KEYS),
            "scale": int(np.float32(self._job.scale).view(np.uint32)),
            "masked": int(self._mask is not None),
        }
        if self._mask:
            # The tile reads one fragment a row if that covers the keys, so a short block's rows are cut.
            address, row = (self._mask.tile(step.head, step.strip, step.block), -(-step.keys // MASK_KEYS) * FRAGMENT)
            settings["mask"] = self._buffers.masks.take(address)[0]
            self.schedule.copy_in(settings["mask"], address, TILE_M, row, self._mask.shape[2])
            reads.append(settings["mask"])
        request = issue("softmax_first" if previous is None else "softmax_next", scores, result, previous or 0)
        row_cycles = chunks * TILE_K // self._config.lanes + 1 + settings["masked"]
        self.schedule.add("softmax", (TILE_M + 2) * row_cycles, request, reads, (result,), **settings)

    def _scale_rows(self, name: str, tiles: list[int], state: int) -> None:
        cycles = TILE_M * (len(tiles) * TILE_N // self._config.lanes + 1)
        self.schedule.add("vector", cycles, issue(name, tiles[0], state, len(tiles)), (state,), tiles)

    def _accumulate(self, step: Step, result: int, out: int) -> None:
        for pair in _pairs(self._out_tiles):
            tiles = [out + tile * C_TILE for tile in pair]
            if step.block:
                self._scale_rows("rescale", tiles, result)
            for chunk, (tile, c) in itertools.product(range(-(-step.keys // TILE_K)), zip(pair, tiles, strict=True)):
                v = self._v.fetch(self.schedule, self._b, step.head, self._chunks * step.block + chunk, tile)
                p = result + STATE_BYTES + chunk * OPERAND
                self._multiply(self._job.values, p, v, c, zero=step.block == chunk == 0, a_buffer=result, transposed=0)
        if step.last:
            for pair in _pairs(self._out_tiles):
                self._scale_rows("normalize", [out + tile * C_TILE for tile in pair], result)
                for tile in pair:
                    self.out.store(self.schedule, out + tile * C_TILE, step.head, step.strip, tile)


def _pairs(count: int) -> list[range]:
    """Two tiles of C take turns, which keeps a dot unit of any latency busy."""
    return [range(first, min(first + 2, count)) for first in range(0, count, 2)]


def attention_program(config: TileConfig, job: Attention) -> Program:
    writer = _Writer(config, job)
    writer.write()
    shape = (*job.q.shape[:2], job.v.shape[2])
    return Program(writer.schedule.requests(), writer.image, writer.out, shape, np.dtype(np.float32))
