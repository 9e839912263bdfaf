"""The decoder's faults and spans, at an instruction a cycle. In the tile, a long instruction would have to be run."""

import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.faults import part
from assurance.timed.drafts import Draft, Drafter
from assurance.timed.instructions import BUILT
from assurance.timed.script import CONFIG, SMEM, TMEM
from assurance.timed.variants import variants_of
from bwgmma.model.tile.effects import Access
from bwgmma.model.tile.isa import FRAGMENT, LANES, SMEM_BASE, Fault
from bwgmma.model.tile.requests import Request
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.frontend.decoder import Decoder
from bwgmma.rtl.tile.plan import Origin, Plan
from bwgmma.tb.benches.records import Numbers

PLAN = Plan(CONFIG)
ROUNDS = 200


def design(tile: Design) -> Design:
    return part(tile, f"{tile.top}_decoder")


def cycles(_: Design) -> Iterator[Cycle]:
    requests, wanted = zip(*_instructions(random.Random(1)), strict=True)
    yield Cycle({"rst": 1})
    for request, due in zip(requests, [Cycle(wanted={"o_valid": 0})] * Decoder.latency + list(wanted), strict=False):
        operands = {f"i_{name}": getattr(request, name) for name in ("word", "mask", "rs1", "rd")}
        operands["i_rs2"] = sum(request.rs2[n] << 32 * n for n in range(LANES))
        yield Cycle({"i_valid": 1, "o_ready": 1, "i_origin": Origin.PORT, **operands}, due.wanted, due.unknown)


def _instructions(rng: random.Random) -> Iterator[tuple[Request, Cycle]]:
    drafter = Drafter(rng, CONFIG, range(SMEM_BASE), range(SMEM_BASE))
    for instruction in BUILT * ROUNDS:
        legal = drafter.legal(instruction, rng.random() ** 0.5, TMEM, SMEM)
        for draft in (legal, *variants_of(rng, legal), *variants_of(rng, legal)):
            *settings, request = drafter.requests(draft)
            yield from ((each, Cycle(wanted={"o_valid": 1, "o_fault": Fault.NONE})) for each in settings)
            yield request, _decoded(draft)


def _decoded(draft: Draft) -> Cycle:
    instruction, spans = draft.instruction, draft.spans
    if fault := Numbers(CONFIG, draft.values).fault_of(instruction):
        return Cycle(wanted={"o_valid": 1, "o_fault": fault})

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
    wanted = {"o_valid": 1, "o_fault": Fault.NONE, "o_footprint": PLAN.footprint.const(footprint).as_bits()}
    return Cycle(wanted=wanted, unknown={"o_footprint": PLAN.footprint.const(unknown).as_bits()})


def _local_fragment(address: int) -> int:
    return address % SMEM_BASE // FRAGMENT | (address in SMEM) << PLAN.local_bits - 1
