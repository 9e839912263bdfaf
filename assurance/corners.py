"""The corner cases of each unit, and which of them a batch of a testbench's cases reaches."""

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from bwgmma.model import softmax as softmax_model
from bwgmma.model.config import TILE_K, TILE_M, ConvertConfig, SoftmaxConfig
from bwgmma.model.formats import E4M3, FP32, SOFTMAX_FORMATS, Format
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode
from bwgmma.tb.sim.operations import SoftmaxRows

Bins = dict[str, bool]
Classes = Mapping[str, np.ndarray]


def crossed(*dimensions: Classes) -> Bins:
    """Each combination of one class from each dimension, and whether any case is in it."""
    return {
        ", ".join(name for name, _ in chosen): bool(np.all(np.broadcast_arrays(*(x for _, x in chosen)), axis=0).any())
        for chosen in itertools.product(*(each.items() for each in dimensions))
    }


def kinds_of(name: str, x: np.ndarray, fmt: Format) -> Classes:
    size, smallest_normal = np.abs(x), 2.0**fmt.min_exponent
    kinds = {
        "zero": size == 0,
        "subnormal": (size > 0) & (size < smallest_normal),
        "normal": (size >= smallest_normal) & (size < fmt.largest),
        "the largest": size == fmt.largest,
        "NaN": np.isnan(x),
    }
    kinds |= {"infinite": np.isinf(x)} if fmt == FP32 else {}
    return {f"{name} {kind}": holds for kind, holds in kinds.items()}


def signs_of(name: str, x: np.ndarray) -> Classes:
    return {f"{name} plus": ~np.signbit(x), f"{name} minus": np.signbit(x)}


def places_of(steps: np.ndarray) -> Classes:
    """Where a magnitude, in steps of its format, lies between two numbers."""
    part, is_odd = steps % 1, steps // 1 % 2 == 1
    return {
        "exact": part == 0,
        "below half a step": (part > 0) & (part < 0.5),
        "a tie above an even number": (part == 0.5) & ~is_odd,
        "a tie above an odd number": (part == 0.5) & is_odd,
        "above half a step": part > 0.5,
    }


def _in_fp32_steps(value: Fraction) -> Fraction:
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    return abs(value) / Fraction(2) ** (max(exponent, FP32.min_exponent) - FP32.frac_bits)


def dot(operands: Matrices, addends: np.ndarray, product: Product) -> Bins:
    a, b, c = decode(operands.a[:, 0], E4M3), decode(operands.b[..., 0], E4M3), addends[:, 0, 0].astype(np.float64)
    products, sums = a * b, (a * b).sum(axis=1)  # Exact, in 41 bits.
    bins = crossed(
        kinds_of("a", a, E4M3), kinds_of("b", b, E4M3), signs_of("product", np.copysign(1, a) * np.copysign(1, b))
    )
    alone = np.count_nonzero(products, axis=1) == 1
    bins |= crossed({f"only product {k}": alone & (products[:, k] != 0) for k in range(TILE_K)})
    of_sum = {"sum minus": sums < 0, "sum zero": sums == 0, "sum plus": sums > 0, "sum NaN": np.isnan(sums)}
    bins |= crossed(kinds_of("c", c, FP32), signs_of("c", c), of_sum)

    both = np.isfinite(c + sums) & (c != 0) & (sums != 0)
    c, sums = c[both], sums[both]
    apart = np.frexp(c)[1] - np.frexp(sums)[1]
    distances = {f"c 2^{n} times the sum": apart == n for n in (-26, -25, -24, -1, 0, 1, 24, 25, 26)}
    distances |= {"c far below": apart < -60, "c far above": apart > 60}
    relations = {"adding": c * sums > 0, "subtracting": c * sums < 0}
    steps = np.array([_in_fp32_steps(Fraction(x) + Fraction(y)) for x, y in zip(c, sums, strict=True)], object)
    bins |= crossed(distances, relations, signs_of("c", c))
    bins |= crossed(places_of(steps), relations, signs_of("result", c + sums))
    extremes = {
        "cancels to zero": c == -sums,
        "cancels 20 bits": (c != -sums) & (np.abs(c + sums) < np.abs(c) * 2.0**-20),
        "rounds up to a power of two": steps >= 2 ** (FP32.frac_bits + 1) - Fraction(1, 2),
    }
    return bins | crossed(extremes, signs_of("c", c))


def mma(operands: Matrices, c: np.ndarray, rows: int) -> Bins:
    heights = {"one row to a B": rows == 1, "16 rows to a B": rows == TILE_M, "more rows to a B": rows > TILE_M}
    chains = {"one group": operands.a.shape[2] <= TILE_K, "a chain of groups": operands.a.shape[2] > TILE_K}
    bins = crossed(*({name: np.array(holds) for name, holds in each.items()} for each in (heights, chains)))
    for name, values in (("a", decode(operands.a, E4M3)), ("b", decode(operands.b, E4M3))):
        bins |= crossed(kinds_of(name, values, E4M3))
    return bins | crossed(kinds_of("c", c, FP32))


def softmax(groups: Sequence[SoftmaxRows]) -> Bins:
    config, bins = SoftmaxConfig(), {}
    for group in groups:
        row, fmt, scale = group.scores[0], group.fmt, group.scale
        length, top, place = len(row), row.max(), int(row.argmax())
        p = decode(softmax_model.softmax(row, fmt, scale, group.out_exponent), fmt)
        is_valid = bool(np.isfinite(top))
        total = np.exp(scale * (row.astype(np.float64) - top)).sum()
        corners = {
            "a NaN": np.isnan(top),
            "a +Inf": top == np.inf,
            "all -Inf": top == -np.inf,
            "some -Inf": is_valid and np.isinf(row).any(),
            "one score": length == 1,
            "a ragged last transfer": length > config.lanes and length % config.lanes,
            "the longest row": length == config.max_row,
            "equal scores": length > 1 and is_valid and (row == top).all(),
            "a negative maximum": is_valid and top < 0,
            "a maximum of zero": top == 0,
            "a subnormal maximum": 0 < abs(top) < 2.0**FP32.min_exponent,
            "a difference past FP32's range": is_valid and FP32.largest < float(top) - float(row.min()) < np.inf,
            **{f"the maximum in lane {n}": is_valid and place % config.lanes == n for n in range(config.lanes)},
            "the maximum in the last transfer": is_valid and 0 < place // config.lanes == (length - 1) // config.lanes,
            **{f"a sum of {2**n} and up": 2**n <= total < 2 ** (n + 1) for n in range(config.max_row.bit_length() - 1)},
            "the smallest scale": scale == 2.0**FP32.min_exponent,
            "the largest scale": scale == FP32.largest,
            "the smallest out_scale": group.out_exponent == fmt.tiny_exponent,
            "the largest out_scale": group.out_exponent == fmt.max_exponent,
            "a probability of 1": (p == 2.0**group.out_exponent).any(),
            "a subnormal probability": ((p > 0) & (p < 2.0**fmt.min_exponent)).any(),
            "a probability that rounds to zero": ((p == 0) & np.isfinite(row)).any(),
        }
        for each, (name, holds) in itertools.product(SOFTMAX_FORMATS, corners.items()):
            bins[f"{each.name}, {name}"] = bins.get(f"{each.name}, {name}") or (each == fmt and bool(holds))
    return bins


def convert(words: np.ndarray, fields: Mapping[str, np.ndarray]) -> Bins:
    def setting(name: str, values: Mapping[str, int]) -> Classes:
        return {label: (fields[name] == value)[:, None] for label, value in values.items()}

    def numbered(name: str, count: int) -> Classes:
        return setting(name, {f"{name} {n}": n for n in range(count)})

    fields = {name: np.zeros(len(words), bool) for name in ("seeded", "index")} | dict(fields)
    config, x, bins = ConvertConfig(), words.view(np.float32).astype(np.float64), {}
    size, saturations = np.abs(x), setting("saturate", {f"saturate {each.name.lower()}": each for each in Saturate})
    for fmt in config.formats:
        target = setting("format", {fmt.name: fmt.port_code})
        roundings = setting("rounding", {each.name.lower(): each for each in config.roundings_to(fmt)})
        normal, beyond = size >= 2.0**fmt.min_exponent, np.isfinite(x) & (size > fmt.largest)
        ranges = {"subnormal": (size > 0) & ~normal, "normal": normal & (size <= fmt.largest)}
        steps = np.ldexp(size, fmt.frac_bits - np.maximum(np.frexp(size)[1] - 1, fmt.min_exponent))
        edges = {
            "zero": size == 0,
            "far below the smallest": (size > 0) & (size < 2.0 ** (fmt.tiny_exponent - 24)),
            "the largest": size == fmt.largest,
            "within a step past the largest": beyond & (size < fmt.largest + 2.0 ** (fmt.max_exponent - fmt.frac_bits)),
            "far past the largest": beyond & (size > 2 * fmt.largest),
            "infinite": np.isinf(x),
            "NaN": np.isnan(x),
        }
        bins |= crossed(target, roundings, ranges, places_of(steps), signs_of("x", x))
        bins |= crossed(target, roundings, saturations, edges, signs_of("x", x))
    bins |= crossed(numbered("byte_sel", 4), numbered("neg", 2), numbered("abs", 2), numbered("seeded", 2))
    refusals = {
        "a format that is not built": ~np.isin(fields["format"], [fmt.port_code for fmt in config.formats]),
        "hotswap to E4M3": (fields["format"] == E4M3.port_code) & (fields["rounding"] == Rounding.HOTSWAP),
        "no such saturation": fields["saturate"] > max(Saturate),
        "a misaligned index": fields["seeded"] & (fields["index"] % config.lanes != 0),
    }
    return bins | crossed(refusals)
