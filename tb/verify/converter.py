"""Holds a user's converter to a rule, and finds its simplest failure."""

import itertools

import numpy as np

from bwgmma.model import convert
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import FP32, UE5M3, Format
from bwgmma.model.matrices import pad
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.tb.benches.bench import show
from bwgmma.tb.benches.convert import hard_inputs, hard_words
from bwgmma.tb.benches.convert_edges import WORD_BITS, directed_conversions
from bwgmma.tb.sim.job import Job
from bwgmma.tb.verify.subject import Subject, Verdict, both_nan


def port_widths(fmt: Format) -> dict[str, int]:
    return {"x": FP32.bits, "y": fmt.bits}


def verify_converter(subject: Subject, how: Conversion, count: int) -> Verdict:
    fmt, random_bits = how.fmt, subject.wrapped.design.inputs.get("i_random", 0)
    if how.rounding.is_random and not random_bits:
        raise ValueError(f"rounding {how.rounding.name.lower()} needs the port `random` in the map")
    x, random = _cases(np.random.default_rng(subject.seed), how, count, random_bits)
    got = subject.examine(_job(x, random, random_bits), len(x)).view(fmt.code_dtype)[:, 0]

    roundings = [each for each in Rounding if random_bits or not each.is_random]
    modes = [mode for mode in itertools.product(roundings, Saturate) if mode[0] is not Rounding.HOTSWAP or fmt == UE5M3]
    results = {mode: convert.convert(x, fmt, *mode, random) for mode in modes}
    matches = [
        f"{rounding.name} with saturate {saturate.name}".lower()
        for (rounding, saturate), each in results.items()
        if not subject.differ(got, each, fmt).any()
    ]
    wanted = results[how.rounding, how.saturate]
    wrong, is_nan = np.flatnonzero(subject.differ(got, wanted, fmt)), both_nan(got, wanted, fmt)
    if not wrong.size:
        return Verdict(len(x), 0, matches)

    words = x.view(np.uint32)
    n = min(wrong, key=lambda n: (is_nan[n], int(words[n] % 2**FP32.frac_bits).bit_count(), words[n]))
    on_port = int(random[n]) << random_bits >> WORD_BITS
    lines = [
        f"x {show(x[n], FP32)}" + f", random {on_port:0{-(-random_bits // 4)}X}" * bool(random_bits),
        f"design   {show(got[n], fmt)}",
        f"expected {show(wanted[n], fmt)}",
    ]
    replay = subject.play(_job(x[: n + 1], random[: n + 1], random_bits), waves="failure")
    return Verdict(len(x), len(wrong), matches, int(is_nan[wrong].sum()), lines, int(replay.cycles[n]), replay.waves)


def _cases(rng: np.random.Generator, how: Conversion, count: int, random_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """FP32 numbers, and random words whose ones all lie within the top `random_bits`."""
    drawn = hard_inputs(rng, how.fmt, count)
    directed, directed_words = directed_conversions(how.fmt, how.rounding)
    x = np.concatenate([drawn, directed.view(np.float32)])
    random = np.concatenate([hard_words(rng, drawn), directed_words])
    if how.rounding.is_random and random_bits < WORD_BITS:
        # The words on either side of a decision would both be cut to the lower side.
        step = np.uint32(1 << WORD_BITS - random_bits)
        x, random = np.tile(x, 2), np.concatenate([random, random + step]) // step * step
    order = rng.permutation(np.flatnonzero(bool(how.fmt.nan_code) | ~np.isnan(x)))
    return x[order], random[order]


def _job(x: np.ndarray, random: np.ndarray, random_bits: int) -> Job:
    """A word's top bit goes to the top bit of the port, whatever its width."""
    values = {"i_x": x}
    if random_bits:
        word_bits = np.unpackbits(random.astype(">u4").view(np.uint8).reshape(len(x), -1), axis=1)
        port_bits = pad(word_bits, random_bits)[:, :random_bits]
        values["i_random"] = np.packbits(port_bits[:, ::-1], axis=1, bitorder="little")
    return Job({"i": len(x), "o": len(x)}, values)
