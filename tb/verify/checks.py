"""Holds a user's dot unit or converter to a rule, and finds its simplest failure."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bwgmma.model import convert, dot
from bwgmma.model.config import ConvertConfig, DotConfig
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import FP32, UE5M3, Format
from bwgmma.model.matrices import pack
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.profiles import GPUS, PROFILES, Product
from bwgmma.model.rounding import decode, encode
from bwgmma.tb.benches import dot_cases
from bwgmma.tb.benches.bench import show
from bwgmma.tb.benches.convert import hard_inputs, hard_words
from bwgmma.tb.sim.job import Job
from bwgmma.tb.sim.simulation import Simulation
from bwgmma.tb.sim.traffic import Traffic
from bwgmma.tb.verify.port_map import PortMap, wrapped

MOST_SHRINKING_STEPS = 100


@dataclass(frozen=True)
class Verdict:
    cases: int
    mismatches: int
    matches: list[str]  # The known rules that give all of the design's results.
    smallest_failure: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Subject:
    sources: Sequence[Path]
    port_map: PortMap
    simulator: str
    seed: int
    any_nan: bool  # Whether every NaN code is as good as another.

    def simulation(self, inputs: dict[str, int], output: dict[str, int]) -> Simulation:
        config = DotConfig() if self.port_map.unit == "dot" else ConvertConfig()
        design, traffic = (wrapped(self.sources, self.port_map, inputs, output), Traffic(0.1, 0.2, seed=self.seed))
        return Simulation(config, self.simulator, traffic=traffic, language="2012", design=design)

    def differ(self, got: np.ndarray, wanted: np.ndarray, fmt: Format) -> np.ndarray:
        return (got != wanted) & ~(self.any_nan & np.isnan(decode(got, fmt)) & np.isnan(decode(wanted, fmt)))


def _outputs(unit: Simulation, name: str, fmt: Format, **inputs: np.ndarray) -> np.ndarray:
    count = len(next(iter(inputs.values())))
    return unit.run(Job({"i": count, "o": count}, inputs))[name].view(fmt.code_dtype)[:, 0]


def verify_dot(subject: Subject, product: Product, count: int) -> Verdict:
    length, a_bits, b_bits = subject.port_map.products, product.a.storage_bits, product.b.storage_bits
    unit = subject.simulation({"a": length * a_bits, "b": length * b_bits, "c": product.c.bits}, {"d": product.c.bits})

    def design(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return _outputs(unit, "o_d", product.c, i_a=pack(a, a_bits), i_b=pack(b, b_bits), i_c=c)

    def fails(cases: dot_cases.Cases, got: np.ndarray, under: Product = product) -> np.ndarray:
        return subject.differ(got, dot.dot(*cases, under).view(got.dtype), product.c)

    cases = dot_cases.random_cases(np.random.default_rng(subject.seed), count, product, length)
    if (product.a, product.b, product.c, length) == (dot.DEFAULT.a, dot.DEFAULT.b, FP32, 32):
        a, b, c = (np.concatenate(pair) for pair in zip(dot_cases.worked()[0], cases, strict=True))
        cases = a, b, c
    got = design(*cases)
    matches = [name for name, other in _alternatives(product).items() if not fails(cases, got, other).any()]
    wrong = fails(cases, got)
    total, mismatches, best = len(wrong), int(wrong.sum()), None
    for _ in range(MOST_SHRINKING_STEPS):
        if not wrong.any():
            break
        n = np.flatnonzero(wrong)[_complexity(*cases, product)[wrong].argmin()]
        best = (cases[0][n], cases[1][n], cases[2][n : n + 1]), got[n]
        cases = _simpler(*best[0], product)
        if not len(cases[2]):
            break
        got = design(*cases)
        wrong = fails(cases, got)
    if best is None:
        return Verdict(total, 0, matches)
    (a, b, c), result = best
    lines = [f"k = {k}: a {show(a[k], product.a)}, b {show(b[k], product.b)}" for k in np.flatnonzero(a | b)]
    lines += [f"c {show(c, product.c)}", f"design   {show(result, product.c)}"]
    lines.append(f"expected {show(dot.dot(a[None], b[None], c, product), product.c)}")
    return Verdict(total, mismatches, matches, lines)


def _alternatives(product: Product) -> dict[str, Product]:
    found = {product.rule.name: product}
    for name, profile in PROFILES.items():
        rules = dict(profile.rules)
        if (
            name not in GPUS
            and (rule := rules.get(product.a))
            and rule == rules.get(product.b)
            and product.c in rule.accumulators
        ):
            found[name] = Product(product.a, product.b, product.c, rule, product.saturate)
    return found


def _complexity(a: np.ndarray, b: np.ndarray, c: np.ndarray, product: Product) -> np.ndarray:
    """Terms count most, then operands that are not 1, then set bits."""
    words = c.view(product.c.code_dtype)
    operands = ((a, product.a), (b, product.b))
    unusual = sum(((x != 0) & (decode(x, fmt) != 1)).sum(axis=-1) for x, fmt in operands)
    ones = sum(np.bitwise_count(x).sum(axis=-1, dtype=int) for x, _ in operands) + np.bitwise_count(words)
    return (((a | b) != 0).sum(axis=-1) + (words != 0)) * 2**24 + unusual * 2**12 + ones


def _simpler(a: np.ndarray, b: np.ndarray, c: np.ndarray, product: Product) -> dot_cases.Cases:
    places, words = np.flatnonzero(a | b), c.view(product.c.code_dtype)
    parts = [part for pieces in (2, 4, len(places)) for part in np.array_split(places, max(pieces, 1))]
    kept = [~np.isin(np.arange(len(a)), part) for part in parts]
    variants = [(a * each, b * each, words) for each in kept] + [
        (a, b, words & mask) for mask in (0 * words, words - 1, product.c.magnitude_mask)
    ]
    for k, (side, fmt) in itertools.product(places[:4], enumerate((product.a, product.b))):
        one = 1 if fmt.is_integer else int(encode(np.ones(1), fmt)[0]) << fmt.ignored_bits
        code = int((a, b)[side][k])
        for simpler in (one, code & code - 1):
            changed = [a.copy(), b.copy()]
            changed[side][k] = simpler
            variants.append((changed[0], changed[1], words))
    left, right, addends = (np.stack(each) for each in zip(*variants, strict=True))
    addends = addends[:, 0].view(c.dtype)
    smaller = _complexity(left, right, addends, product) < _complexity(a[None], b[None], c, product)
    return left[smaller], right[smaller], addends[smaller]


def verify_converter(subject: Subject, how: Conversion, count: int) -> Verdict:
    fmt, rng, has_random = how.fmt, np.random.default_rng(subject.seed), "random" in subject.port_map.ports
    if how.rounding.is_random and not has_random:
        raise ValueError(f"rounding {how.rounding.name.lower()} needs the port `random` in the map")
    unit = subject.simulation({"x": 32} | ({"random": 32} if has_random else {}), {"y": fmt.bits})
    x = hard_inputs(rng, fmt, count)
    x = x if fmt.nan_code else x[~np.isnan(x)]
    random = hard_words(rng, x)
    got = _outputs(unit, "o_y", fmt, i_x=x, **({"i_random": random} if has_random else {}))
    modes = [mode for mode in itertools.product(Rounding, Saturate) if mode[0] is not Rounding.HOTSWAP or fmt == UE5M3]
    results = {mode: convert.convert(x, fmt, *mode, random) for mode in modes}
    matches = [
        f"{rounding.name} with saturate {saturate.name}".lower()
        for (rounding, saturate), each in results.items()
        if not subject.differ(got, each, fmt).any()
    ]
    wanted = results[how.rounding, how.saturate]
    wrong = np.flatnonzero(subject.differ(got, wanted, fmt))
    if not wrong.size:
        return Verdict(len(x), 0, matches)
    n = min(wrong, key=lambda n: (int(x[n].view(np.uint32) % 2**FP32.frac_bits).bit_count(), int(x[n].view(np.uint32))))
    lines = [
        f"x {show(x[n], FP32)}" + f", random {random[n]:08X}" * has_random,
        f"design   {show(got[n], fmt)}",
        f"expected {show(wanted[n], fmt)}",
    ]
    return Verdict(len(x), len(wrong), matches, lines)
