"""TMEM and SMEM alone, with every port fighting every other for long enough to grow urgent."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from assurance.blocks.bank_model import ALL, BITS, URGENT_AFTER, Access, BankModel
from assurance.blocks.replay import Cycle
from assurance.faults import part
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.export.design import Design

SPELL = URGENT_AFTER + 12
RANDOM_SPELLS = 120


@dataclass(frozen=True)
class Memory:
    """Each bit of a bank's number is the parity of the address's bits under one of the `masks`."""

    name: str
    masks: tuple[int, ...]
    single_port: bool

    def design(self, tile: Design) -> Design:
        return part(tile, f"{tile.top}_{self.name}")

    def bank_of(self, address: int) -> int:
        return sum((address & mask).bit_count() % 2 << n for n, mask in enumerate(self.masks))

    def cycles(self, design: Design) -> Iterator[Cycle]:
        rng, size = random.Random(1), 1 << design.inputs["read0_request_address"]
        ports = [name.removesuffix("_request_valid") for name in design.inputs if name.endswith("_request_valid")]
        model = BankModel(self.bank_of, self.single_port, dict.fromkeys(ports))
        # Few enough for reads to meet writes, and with carries of every length to the next fragment.
        lengths = list(range(size.bit_length())) * 3
        places = [(rng.randrange(size) | (1 << ones) - 1) - back & size - 1 for ones in lengths for back in range(4)]
        yield Cycle({"rst": 1})
        for users, is_fight in _spells(rng, ports):
            bank = self.bank_of(rng.choice(places))
            addresses = [each for each in places if not is_fight or self.bank_of(each) == bank]
            for _ in range(SPELL):
                cycle = model.step()
                for port in ports:
                    is_valid = port in users and (is_fight or rng.random() < 0.7)
                    request = _request(rng, design, port, rng.choice(addresses), is_fight) | {"valid": is_valid}
                    cycle.given |= {f"{port}_request_{name}": value for name, value in request.items()}
                    if is_valid and not model.held[port]:
                        model.held[port] = _access(request, size)
                yield cycle


def _spells(rng: random.Random, ports: list[str]) -> Iterator[tuple[list[str], bool]]:
    """The ports that are in use, and whether all want one bank without a pause."""
    yield from [(ports, False)] * 4
    kinds = [[port for port in ports if port.startswith(kind)] for kind in ("read", "write")]
    for reads, writes in itertools.zip_longest(*(itertools.combinations(each, 2) for each in kinds), fillvalue=()):
        yield [*reads, *writes], True
    for n in range(RANDOM_SPELLS):
        users = ports if n % 12 == 0 else rng.sample(ports, rng.randint(2, len(ports)))
        yield users, n % 3 == 0


def _request(rng: random.Random, design: Design, port: str, address: int, wants_first: bool) -> dict[str, int]:
    if port.startswith("read"):
        width = design.inputs[f"{port}_request_wanted"]
        return {"address": address, "wanted": rng.choice([2**width - 1, rng.getrandbits(width)]) | wants_first}
    width = design.inputs[f"{port}_request_strobes"] // FRAGMENT
    choices = [0, 2**FRAGMENT - 1, rng.getrandbits(FRAGMENT), 1 << rng.randrange(FRAGMENT)]
    strobes = sum(rng.choice(choices) << FRAGMENT * n for n in range(width)) | wants_first
    return {"address": address, "strobes": strobes, "data": rng.getrandbits(BITS * width), "last": rng.getrandbits(1)}


def _access(request: dict[str, int], size: int) -> Access:
    enables, each = (request["wanted"], 1) if "wanted" in request else (request["strobes"], FRAGMENT)
    fragments = {
        (request["address"] + n) % size: (n, strobes, request.get("data", 0) >> BITS * n & ALL)
        for n in range(enables.bit_length() // each + 1)
        if (strobes := (enables >> each * n) % 2**each)
    }
    return Access(fragments, request.get("last", 0))


TMEM = Memory("tmem", (0b1, 0b10, 0b100_0100), single_port=False)
SMEM = Memory("smem", (0b1, 0b10_0010), single_port=True)
