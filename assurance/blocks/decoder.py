"""The decoder's settings, faults and spans, at an instruction a cycle. No engine has to carry them out."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.blocks.stages import Stages
from assurance.faults import part
from assurance.timed.drafts import Draft, Drafter
from assurance.timed.instructions import BUILT
from assurance.timed.script import CONFIG, SMEM, TMEM
from assurance.timed.variants import variants_of
from bwgmma.model.tile.effects import Access
from bwgmma.model.tile.isa import FRAGMENT, INSTRUCTIONS, LANES, SETTINGS, SMEM_BASE, Fault, reset_settings
from bwgmma.model.tile.requests import Request, issue, shape
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.frontend.decoder import Decoder
from bwgmma.rtl.tile.plan import Origin, Plan
from bwgmma.tb.benches.records import Numbers

PLAN = Plan(CONFIG)
ROUNDS = 150
SETTERS = {INSTRUCTIONS[f"set_{name}"].bits: each for name, each in SETTINGS.items()}


def design(tile: Design) -> Design:
    return part(tile, f"{tile.top}_decoder")


def cycles(_: Design) -> Iterator[Cycle]:
    """Between instructions the inputs hold a change of setting that is not valid. One setting is read in each cycle."""
    rng = random.Random(1)
    stages, names = Stages(rng, Decoder.latency), list(SETTINGS)
    settings, shown, changes = reset_settings(CONFIG), {}, {}
    yield Cycle({"rst": 1})
    kinds = (_changes_of_setting, _unknown_words, _instructions, _sparse_shapes)
    for request, due in itertools.chain.from_iterable(each(rng) for each in kinds):
        for each, valid in [(_change_of_setting(rng), False)] * (rng.random() < 0.1) + [(request, True)]:
            for cycle in stages.offer(dataclasses.replace(due, given=_ports(each)), valid=valid):
                cycle.given["setting_index"] = index = rng.randrange(len(names))
                cycle.wanted |= {"setting": shown[names[index]]} if shown else {}
                shown = settings
                yield cycle
            settings, changes = settings | changes, _changed_by(each) if valid else {}


def _ports(request: Request) -> dict[str, int]:
    operands = {f"i_{name}": getattr(request, name) for name in ("word", "mask", "rs1", "rd")}
    return {**operands, "i_rs2": sum(request.rs2[n] << 32 * n for n in range(LANES)), "i_origin": Origin.PORT}


def _change_of_setting(rng: random.Random) -> Request:
    setting = rng.choice(list(SETTINGS.values()))
    inside = rng.randint(setting.low, setting.high)
    values = [inside, inside, inside ^ 1 << rng.randrange(32), setting.low, setting.high]
    return issue(f"set_{setting.name}", rng.choice([*values, setting.low - 1, setting.high + 1]))


def _changed_by(request: Request) -> dict[str, int]:
    return setting.changed_by(request.rs1) if (setting := SETTERS.get(request.word)) else {}


def _changes_of_setting(rng: random.Random) -> Iterator[tuple[Request, Cycle]]:
    for request in (_change_of_setting(rng) for _ in range(20_000)):
        yield request, Cycle(wanted={"o_fault": Fault.NONE if _changed_by(request) else Fault.VALUE})


def _unknown_words(rng: random.Random) -> Iterator[tuple[Request, Cycle]]:
    """Each is one bit away from an instruction."""
    for instruction, bit in itertools.product(INSTRUCTIONS.values(), range(32)):
        word = instruction.bits ^ 1 << bit
        if not any(word & each.fixed == each.bits for each in INSTRUCTIONS.values()):
            request = issue(instruction.name, rng.getrandbits(2))._replace(word=word)
            yield request, Cycle(wanted={"o_fault": Fault.ENCODING})


def _instructions(rng: random.Random) -> Iterator[tuple[Request, Cycle]]:
    drafter = Drafter(rng, CONFIG, range(SMEM_BASE), range(SMEM_BASE))
    for instruction in BUILT * ROUNDS:
        legal = drafter.legal(instruction, rng.random() ** 0.5, TMEM, SMEM)
        for draft in (legal, *variants_of(rng, legal), *variants_of(rng, legal), *_long_copies(rng, legal)):
            yield from _sent(drafter, draft)


def _sparse_shapes(rng: random.Random) -> Iterator[tuple[Request, Cycle]]:
    """A copy of one bit times one bit is too large, or not, by a single partial product."""
    drafter = Drafter(rng, CONFIG, range(SMEM_BASE), range(SMEM_BASE))
    for name in ("copy_in", "copy_out"):
        legal = drafter.legal(INSTRUCTIONS[name], 0, TMEM, SMEM).changed(rs1=SMEM_BASE, rs2=0)
        for rows, fragments in itertools.product(range(16), range(12)):
            yield from _sent(drafter, legal.changed(rd=shape(1 << rows, FRAGMENT << fragments)))


def _sent(drafter: Drafter, draft: Draft) -> Iterator[tuple[Request, Cycle]]:
    *settings, request = drafter.requests(draft)
    yield from ((each, Cycle(wanted={"o_fault": Fault.NONE})) for each in settings)
    yield request, _decoded(draft)


def _long_copies(rng: random.Random, draft: Draft) -> Iterator[Draft]:
    """Any number of rows at any stride, for the decoder's two multipliers."""
    if not (transfer := draft.instruction.transfer) or transfer.shape != "rd" or not transfer.stride:
        return
    for _ in range(20):
        rows = rng.randint(1, 2 ** rng.randint(1, 12))
        row_bytes = FRAGMENT * min(rng.randint(1, len(SMEM) // FRAGMENT // rows + 1), 0xFFF)
        stride = rng.randrange(0, SMEM_BASE // rows, FRAGMENT)
        start = rng.randrange(0, SMEM_BASE - (rows - 1) * stride, FRAGMENT)
        yield draft.changed(rs1=SMEM_BASE, rs2=start, rd=shape(rows, row_bytes), **{transfer.stride: stride})


def _decoded(draft: Draft) -> Cycle:
    instruction, spans = draft.instruction, draft.spans
    if fault := Numbers(CONFIG, draft.values).fault_of(instruction):
        return Cycle(wanted={"o_fault": fault})

    def local(access: Access | None) -> dict[str, int]:
        if access not in spans or not access:
            return {}
        first, last = (_local_fragment(spans[access][n]) for n in (0, -1))
        return {"start": first, "end": last + 1}

    footprint = {"write": local(instruction.destination), "reads": list(map(local, instruction.sources_in(CONFIG)))}
    unknown = {"transfer": {"start": -1}}
    if transfer := instruction.transfer:
        start, size = draft.values["rs2"], FRAGMENT
        if transfer.stride:
            rows, row_bytes = divmod(draft.values[transfer.shape], 1 << 16)
            size = (rows - 1) * draft.values[transfer.stride] + row_bytes
        footprint["transfer"], unknown = {"start": start // FRAGMENT, "end": -(-(start + size) // FRAGMENT)}, {}
    wanted = {"o_fault": Fault.NONE, "o_footprint": PLAN.footprint.const(footprint).as_bits()}
    return Cycle(wanted=wanted, unknown={"o_footprint": PLAN.footprint.const(unknown).as_bits()})


def _local_fragment(address: int) -> int:
    return address % SMEM_BASE // FRAGMENT | (address in SMEM) << PLAN.local_bits - 1
