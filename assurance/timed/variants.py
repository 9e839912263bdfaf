"""Instructions that are only just legal, or only just not."""

import random

from assurance.timed.drafts import Draft
from assurance.timed.script import SMEM, TMEM
from bwgmma.model.tile.isa import FRAGMENT, SETTINGS, WORD


def variants_of(rng: random.Random, draft: Draft) -> list[Draft]:
    return rng.choice([_at_the_end, _at_each_other, _bits_flipped, _bits_flipped])(rng, draft)


def touching(span: range, size: int, from_below: bool) -> tuple[int, int]:
    """Where another span of this size shares one fragment with it, and where it just shares none."""
    first, end, size = span.start // FRAGMENT * FRAGMENT, _rounded_up(span.stop), _rounded_up(size)
    return (first - size + FRAGMENT, first - size) if from_below else (end - FRAGMENT, end)


def _rounded_up(size: int) -> int:
    return -(-size // FRAGMENT) * FRAGMENT


def _at_the_end(rng: random.Random, draft: Draft) -> list[Draft]:
    access, span = rng.choice(list(draft.spans.items()))
    last = (SMEM if span.start in SMEM else TMEM).stop - len(span)
    return [draft.moved(access, last + step) for step in (0, access.alignment)]


def _at_each_other(rng: random.Random, draft: Draft) -> list[Draft]:
    spans, destination = draft.spans, draft.instruction.destination
    if not destination or len(spans) < 2:
        return _at_the_end(rng, draft)
    source = rng.choice([each for each in spans if each != destination])
    starts = touching(spans[source], len(spans[destination]), rng.random() < 0.5)
    return [draft.moved(destination, start) for start in (*starts, spans[source].start)]


def _bits_flipped(rng: random.Random, draft: Draft) -> list[Draft]:
    variants = []
    for name in rng.choices(draft.operands, k=6):
        low, high = (SETTINGS[name].low, SETTINGS[name].high) if name in SETTINGS else (0, WORD)
        bit = rng.randrange(rng.choice([high.bit_length(), min(high.bit_length(), 18)]))
        value = rng.choice([draft.values[name] ^ 1 << bit] * 8 + [low, high])
        if low <= value <= high:
            variants.append(draft.changed(**{name: value}))
    return variants
