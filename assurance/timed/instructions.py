"""Stretches that follow from the instructions' records: alone, at their limits, in pairs, and all at once."""

import itertools

from assurance.timed.drafts import WITH_MEMORY, Draft
from assurance.timed.script import CONFIG, DATA, OUTPUT, SMEM, TMEM, Script, Steps
from assurance.timed.variants import touching, variants_of
from bwgmma.model.modes import Rounding
from bwgmma.model.tile.config import KIB
from bwgmma.model.tile.effects import Access
from bwgmma.model.tile.isa import FRAGMENT, INSTRUCTIONS, SETTINGS, Instruction
from bwgmma.model.tile.registers import ENGINES
from bwgmma.model.tile.requests import issue, shape
from bwgmma.rtl.tile.engines import ENGINE_TYPES
from bwgmma.rtl.tile.plan import Plan

BUILT = [each for each in WITH_MEMORY if each.destination or each.sources_in(CONFIG)]
BY_ENGINE = {engine: [each for each in BUILT if each.engine == engine] for engine in ENGINES}
WRITE = -1  # A slot of the scoreboard. The sources count from 0.
TRIES = 60


def singles(script: Script, rounds: int, size: float, engine: str = "") -> Steps:
    """Each instruction on fresh data, with its result kept."""
    for instruction in _shuffled(script, BY_ENGINE.get(engine, BUILT) * rounds):
        yield from _kept(script, script.drafter.legal(instruction, size * script.rng.random() ** 0.3, TMEM, SMEM))


def _kept(script: Script, draft: Draft) -> Steps:
    for span in draft.spans.values():
        if script.rng.random() < 0.5:
            yield from script.fill(span)
    yield from script.send(draft)
    if draft.instruction.destination:
        yield from script.record(draft.spans[draft.instruction.destination])


def random_rounding(script: Script, count: int) -> Steps:
    """The generator's index is a sum, which is aimed at a carry into each of its bits."""
    rng, modes = script.rng, [each for each in Rounding if each.is_random]
    for n in range(count):
        name = rng.choice(["vector_convert"] * 3 + ["convert_rows", "convert_tile"])
        draft = script.drafter.legal(INSTRUCTIONS[name], 0.7, TMEM, SMEM)
        carry, pitch = n % 32, draft.values["random_pitch"]
        row = (rng.getrandbits(32) >> carry << carry) - rng.choice([1, 2, rng.randint(1, 2 * pitch + 1)])
        draft = draft.changed(rounding=rng.choice(modes), random_row=row % (SETTINGS["random_row"].high + 1))
        yield from _kept(script, draft)


def crowds(script: Script, engines: list[str]) -> Steps:
    """Short instructions behind a long one, so that each queue inside the engine fills."""
    rng = script.rng
    for engine in engines:
        share = (4 if engine == "softmax" else 2) * KIB
        kinds, areas = rng.sample(BY_ENGINE[engine], 2), [TMEM[n : n + share] for n in TMEM[::share]]
        sizes = [0.7, *rng.choices([0, 0.1, 0.3], k=len(areas) - 1)]
        drafts = [script.drafter.legal(rng.choice(kinds), *each, SMEM) for each in zip(sizes, areas, strict=True)]
        yield from script.send(*drafts)
        for span in (draft.spans[draft.instruction.destination] for draft in drafts if draft.instruction.destination):
            yield from script.record(span)
            yield from script.fill(span)


def edges(script: Script, rounds: int, size: float) -> Steps:
    """The variants that would still run are left out if they are long."""
    rng = script.rng
    for instruction in _shuffled(script, BUILT * rounds):
        draft = script.drafter.legal(instruction, size * rng.random(), TMEM, SMEM)
        for variant in variants_of(rng, draft):
            if not variant.is_legal or _bytes(variant) <= 2 * KIB + _bytes(draft):
                yield from script.send(variant)
                yield from script.verdict()


def _bytes(draft: Draft) -> int:
    return sum(map(len, draft.spans.values()))


def pairs(script: Script) -> Steps:
    """Each place in each engine's queue is met through each of the scoreboard's comparators, and missed narrowly."""
    plan = Plan(CONFIG)
    kinds = [(WRITE, WRITE), *((WRITE, n) for n in range(plan.most_sources()))]
    for engine in ENGINES:
        for old_slot, new_slot in kinds + [(n, WRITE) for n in range(plan.most_sources(engine))]:
            for meets in (True, False):
                for _ in range(ENGINE_TYPES[engine].depth(plan)):
                    if pair := _pair(script, engine, old_slot, new_slot, meets):
                        yield from _held_up(script, *pair)
    for first, second in itertools.permutations(("load", "store")):
        for meets in (True, False):
            for _ in range(ENGINE_TYPES[first].depth(plan) | 1):
                yield from _global_pair(script, first, second, meets)


def _slot(instruction: Instruction, slot: int) -> Access | None:
    return instruction.destination if slot == WRITE else next(iter(instruction.sources_in(CONFIG)[slot:]), None)


def _pair(script: Script, engine: str, old_slot: int, new_slot: int, meets: bool) -> tuple[Draft, Draft] | None:
    rng, half = script.rng, len(TMEM) // 2
    olds = [each for each in BY_ENGINE[engine] if _slot(each, old_slot)]
    news = [each for each in BUILT if _slot(each, new_slot)]
    news = [each for each in news if each.engine != engine] or news
    for _ in range(TRIES * bool(olds)):
        areas = rng.sample([TMEM[:half], TMEM[half:]], 2)
        old, new = (
            script.drafter.legal(rng.choice(kinds), 0.3, area, SMEM)
            for kinds, area in zip((olds, news), areas, strict=True)
        )
        theirs, ours = _slot(old.instruction, old_slot), _slot(new.instruction, new_slot)
        if theirs in old.spans and ours in new.spans and ours:
            start = touching(old.spans[theirs], len(new.spans[ours]), rng.random() < 0.5)[not meets]
            if (new := new.moved(ours, start)).is_legal:
                return old, new
    return None


def _held_up(script: Script, old: Draft, new: Draft) -> Steps:
    """Settings come between them, so an engine that is quick has to wait for a copy first."""
    if old.instruction.engine == "scalar":
        span = next(iter(old.spans.values()))
        yield from script.fill(range(span.start, span.stop))
    yield from script.send(old, new)
    yield issue("bwgmma_wait")
    yield from script.verdict()


def _global_pair(script: Script, first: str, second: str, meets: bool) -> Steps:
    rng, names = script.rng, {"load": "copy_in", "store": "copy_out"}
    rows, row_bytes, stride = rng.randint(1, 5), FRAGMENT * rng.randint(1, 4), FRAGMENT * rng.randint(4, 300)
    start = rng.choice(OUTPUT[KIB : -32 * KIB : FRAGMENT])
    span = range(start, start + (rows - 1) * stride + row_bytes)
    script.drafter.forget()
    yield issue(f"set_{first}_stride", stride)
    yield issue(names[first], rng.choice(TMEM[:-KIB:FRAGMENT]), start, shape(rows, row_bytes))
    other = touching(span, 64, rng.random() < 0.5)[not meets]
    yield issue(names[second], rng.choice(SMEM[:-KIB:FRAGMENT]), other, shape(1, 64))
    yield from script.verdict()


def storm(script: Script, count: int, size: float) -> Steps:
    """All engines at once, each in an area of its own, so that they meet at the banks and fill their queues."""
    rng, share = script.rng, len(TMEM) // len(ENGINES) // KIB * KIB
    areas = dict(zip(_shuffled(script, ENGINES), (TMEM[n : n + share] for n in TMEM[::share]), strict=False))
    third = len(SMEM) // 3 // KIB * KIB
    smem = {"array": SMEM[:third], "load": SMEM[third : 2 * third]}
    for _ in range(count):
        engines = rng.sample(ENGINES, rng.randint(2, len(ENGINES)))
        for engine in engines * rng.randint(1, 3):
            draft = script.drafter.legal(
                rng.choice(BY_ENGINE[engine]), size, areas[engine], smem.get(engine, SMEM[2 * third :])
            )
            yield from script.send(*[draft] * rng.choice([1, 1, 2, 5]))
        spoilt = areas[rng.choice(ENGINES)]
        yield from script.record(spoilt)
        yield from script.fill(spoilt)


def far_copies(script: Script, count: int) -> Steps:
    """Strides and addresses of any size: between islands of memory, and up to the last byte below SMEM."""
    rng, island = script.rng, 4 * KIB
    first, stride = 0x9000_0000 + FRAGMENT * rng.getrandbits(22), FRAGMENT * rng.getrandbits(22) + island
    islands = [range(first + n * stride, first + n * stride + island) for n in range(12)]
    script.ranges += [*islands, range(SMEM.start - island, SMEM.start)]
    script.contents |= {each.start: script.numbers(island) for each in islands}
    for _ in range(count):
        name, setting = rng.choice([("copy_in", "set_load_stride"), ("copy_out", "set_store_stride")])
        rows, row_bytes = rng.randint(1, len(islands)), FRAGMENT * rng.randint(1, 20)
        start = rng.choice(rng.choice(islands[: len(islands) - rows + 1])[: island // 2 : FRAGMENT])
        local = rng.choice(TMEM[: -4 * KIB : FRAGMENT])
        yield issue(setting, stride + FRAGMENT * rng.randrange(8))
        yield issue(name, local, start, shape(rows, row_bytes))
        yield from script.record(range(local, local + rows * row_bytes))
        rows = round(2 ** rng.uniform(0, rng.choice([5, 8, 12])))
        row_bytes = FRAGMENT * round(min(len(TMEM) // FRAGMENT // rows, 0xFFF) ** rng.random() ** 4)
        step = FRAGMENT * rng.randrange((SMEM.start - row_bytes) // FRAGMENT // max(rows - 1, 1))
        last = SMEM.start - (rows - 1) * step - row_bytes
        yield issue(setting, step)
        for beyond in (0, FRAGMENT):
            yield issue(name, 0, last + beyond, shape(rows, row_bytes))
            yield from script.verdict("fault_instruction", "fault_index")
        yield issue(setting, FRAGMENT * rng.getrandbits(28))
        yield issue(name, 0, DATA.start, shape(rng.choice([1, 2, rng.randint(1, 4096)]), FRAGMENT))
        yield from script.verdict()
        yield from script.fill(TMEM[: 4 * KIB])


def largest_copies(script: Script) -> Steps:
    """The most rows and the longest row, in which every bit of a count is set."""
    for rows, row_bytes in ((len(SMEM) // FRAGMENT, FRAGMENT), (1, len(SMEM) - FRAGMENT)):
        yield from (issue(f"set_{side}_stride", 2 * FRAGMENT) for side in ("load", "store"))
        yield issue("copy_in", SMEM.start, DATA.start, shape(rows, row_bytes))
        yield issue("copy_out", SMEM.start, OUTPUT.start + 256 * KIB * (rows > 1), shape(rows, row_bytes))
        yield from script.verdict()


def _shuffled(script: Script, items: list | tuple) -> list:
    return script.rng.sample(items, len(items))
