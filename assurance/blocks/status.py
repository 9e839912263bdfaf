"""The counters and the record of the earliest fault, at counts and indices that no simulation lasts for."""

import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.faults import part, preset
from assurance.timed.script import CONFIG
from bwgmma.model.tile import registers
from bwgmma.model.tile.isa import WORD, Fault
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.frontend.status import EVENTS, INDEX_BITS, JOB_FAULT, READERS

NAMES = {each.offset // 4: name for name, each in registers.REGISTERS.items() if each.offset < 4 << INDEX_BITS}
NO_FAULT = dict.fromkeys(registers.FAULT, 0)


def design(tile: Design) -> Design:
    """At a reset, counter n starts from the input `refusal_fault_info`, shifted right by n."""
    status = part(tile, f"{tile.top}_status")
    for n, name in enumerate(registers.COUNTERS):
        status = preset(status, f"count_{name}", f"refusal_fault_info >> {n}")
    return status


def cycles(block: Design) -> Iterator[Cycle]:
    rng = random.Random(1)
    for ones in list(range(56)) * 10:
        start = rng.getrandbits(64) | (1 << ones) - 1
        yield Cycle({"rst": 1, "refusal_fault_info": start})
        yield from _after_reset(rng, block, {name: start >> n & WORD for n, name in enumerate(registers.COUNTERS)})


def _after_reset(rng: random.Random, block: Design, counters: dict[str, int]) -> Iterator[Cycle]:
    record, late, events = NO_FAULT, None, EVENTS.from_bits(0)
    for _ in range(40):
        given = _inputs(rng, block, record["fault_index"])
        job_fault = JOB_FAULT.from_bits(given["job_fault"])
        values = registers.build_registers(CONFIG) | counters | record
        values |= {name: job_fault[name] for name in registers.JOB_FAULT}
        names = (NAMES.get(given["indices"] >> INDEX_BITS * n & 2**INDEX_BITS - 1, "") for n in range(READERS))
        offered = next((side for side in ("load_error", "store_error") if given[f"{side}_valid"]), None)
        is_settled = not late and not offered
        wanted = {"values": sum(values.get(name, 0) << 32 * n for n, name in enumerate(names))}
        wanted |= {"faulted": bool(record["fault"]), "settled": is_settled, "refusal_ready": is_settled}
        wanted |= {"load_error_ready": not late, "store_error_ready": not late and offered != "load_error"}
        yield Cycle(given, wanted)

        heard = late
        if is_settled and given["refusal_valid"]:
            heard = _record(given["refusal_cause"], *reversed(divmod(given["refusal_fault_info"], 2**32)))
        is_older = late and (late["fault_index"] - record["fault_index"]) >> 31 & 1
        if heard and not given["in_job"] and (is_older or given["clear"] or not record["fault"]):
            record = heard
        elif given["clear"]:
            record = NO_FAULT
        is_taken = offered and not late
        late = _record(Fault.BUS, given[f"{offered}_word"], given[f"{offered}_index"]) if is_taken else None
        counters = {name: 0 if given["zero"] else count + events[name] & WORD for name, count in counters.items()}
        events = EVENTS.from_bits(given["events"])


def _inputs(rng: random.Random, block: Design, index: int) -> dict[str, int]:
    given = {name: rng.getrandbits(bits) for name, bits in block.inputs.items()}
    chances = {"zero": 0.01, "clear": 0.1, "in_job": 0.1, "load_error_valid": 0.2, "store_error_valid": 0.2}
    given |= {name: rng.random() < chance for name, chance in chances.items()}
    for side in ("load_error", "store_error"):
        given[f"{side}_index"] = index + rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(33)) & WORD
    return given | {"refusal_cause": rng.choice([each for each in Fault if each])}


def _record(cause: int, word: int, index: int) -> dict[str, int]:
    return {"fault": cause, "fault_instruction": word, "fault_index": index}
