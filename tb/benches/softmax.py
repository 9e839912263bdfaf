"""Random and directed rows for softmax. Settings change from each row to the next."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from bwgmma.model import softmax as model
from bwgmma.model.config import SoftmaxConfig
from bwgmma.model.formats import BF16, E4M3, FP16, FP32, PORT_CODE_BITS, SOFTMAX_FORMATS
from bwgmma.model.rounding import decode
from bwgmma.model.softmax_constants import OUT_SCALE_BITS
from bwgmma.tb.benches.bench import Index, Run, show
from bwgmma.tb.benches.bit_patterns import one_bit_apart, special_codes, walking_one
from bwgmma.tb.benches.softmax_edges import edge_rows, tie_rows
from bwgmma.tb.sim.operations import SoftmaxRows, run_softmax
from bwgmma.tb.sim.simulation import Simulation

INF, NAN = np.inf, np.nan


def directed_rows() -> list[SoftmaxRows]:
    largest, smallest = FP32.largest, 2.0**FP32.min_exponent
    rows = [
        ([1e6, 1e6 - 1], 1.0),  # Scaling before subtracting would lose the difference.
        ([3e38, -3e38], smallest),  # The difference overflows FP32.
        ([largest, -largest, 0], largest),
        ([1e-45, 0, -1e-45, -0.0], largest),
        ([smallest, np.nextafter(np.float32(smallest), 0)], largest),
        ([0.75 * smallest, 0.25 * smallest, 0, -0.5 * smallest], largest),  # Only this scale shows subnormals.
        ([-0.125 * smallest, -0.5 * smallest, -1.5 * smallest], largest),
        ([-largest, -largest], 1.0),
        ([-5, -3, -4, -70], 1.0),
        ([2, np.nextafter(np.float32(2), 0)], 2.0**23),
        ([7], 1.0),
        ([1, -INF, 2], 1.0),
        ([-INF] * 5, 1.0),
        ([1, NAN, 2], 1.0),
        ([0, 0, 0, 0, 0, 0], 1.0),
        ([1, 2, 3, 4, INF], 1.0),
        ([-INF, -NAN], 1.0),
        (list(range(0, -48, -4)), 1.0),
    ]
    return [SoftmaxRows(np.array([row], np.float32), fmt, scale) for row, scale in rows for fmt in (E4M3, FP16)]


def one_bit_rows(lanes: int, longest: int) -> list[SoftmaxRows]:
    """Those in which one bit or one lane decides a result."""
    return [*tie_rows(lanes), *lane_rows(lanes), *gap_rows(), *uniform_rows(longest)]


def lane_rows(lanes: int) -> list[SoftmaxRows]:
    """Rows of two transfers, in which one place holds a special score, or the maximum by just one bit."""
    length, groups = 2 * lanes, []
    is_special = np.eye(length, dtype=bool)
    specials = special_codes(FP32).view(np.float32)
    for others in (-1, -INF):
        groups.append(SoftmaxRows(np.where(is_special, specials[:, None, None], others).reshape(-1, length), FP16))
    for zero in np.array([0.0, -0.0], np.float32):
        groups.append(SoftmaxRows(np.where(is_special, zero, -zero), E4M3))
    # Only a scale as large as the difference is small shows which score was taken for the maximum.
    for larger, smaller in zip(*one_bit_apart(), strict=True):
        scale = 2.0 ** np.clip(-np.frexp(larger - smaller)[1], FP32.min_exponent, FP32.max_exponent)
        groups.append(SoftmaxRows(np.where(is_special, larger, smaller), FP16, float(scale)))
    return groups


def gap_rows() -> list[SoftmaxRows]:
    """Two scores whose difference has a single one, at every place and under the usual scale and the largest."""
    powers = np.ldexp(1.0, np.arange(FP32.tiny_exponent, FP32.max_exponent + 1))
    pairs = [np.column_stack(pair) for pair in ((0 * powers, -powers), (powers, -powers), (powers, powers / 2))]
    scores = np.concatenate([*pairs, np.column_stack(one_bit_apart())]).astype(np.float32)
    return [SoftmaxRows(scores, FP16, scale, FP16.max_exponent) for scale in (1.0, 2.0**FP32.max_exponent)]


def uniform_rows(longest: int) -> list[SoftmaxRows]:
    """Each sum that is a power of two."""
    return [SoftmaxRows(np.zeros((1, length), np.float32), FP16) for length in walking_one(longest.bit_length())]


def setting_rows() -> list[SoftmaxRows]:
    """Every `out_scale` and format code, and the scales on both sides of each limit. Most are refused."""
    row, reach = np.array([[1, 2, 3]], np.float32), 2 ** (OUT_SCALE_BITS - 1)
    others = set(range(2**PORT_CODE_BITS)) - {fmt.port_code for fmt in SOFTMAX_FORMATS}
    return [
        *(SoftmaxRows(row, fmt, out_exponent=n) for fmt in SOFTMAX_FORMATS for n in range(-reach, reach)),
        *(SoftmaxRows(row, FP16, scale) for scale in decode(special_codes(FP32), FP32).tolist()),
        *(SoftmaxRows(row, dataclasses.replace(FP16, port_code=code)) for code in sorted(others)),
    ]


def flat_rows(rng: np.random.Generator, longest: int) -> list[SoftmaxRows]:
    """Nearly equal scores, so that the sums fall in every binade up to the longest row's."""
    return [
        SoftmaxRows(rng.normal(0, 0.03, (1, length)).astype(np.float32), fmt, out_exponent=fmt.max_exponent)
        for length in np.geomspace(2, longest, longest.bit_length() * 2, dtype=int)
        for fmt in SOFTMAX_FORMATS
    ]


def random_rows(rng: np.random.Generator, count: int, longest: int) -> list[SoftmaxRows]:
    """Rows whose scaled spread is a few binades, at every size of score."""
    groups = []
    for _ in range(count):
        length = int(
            rng.choice([int(rng.integers(1, 9)), min(32, longest), int(rng.integers(1, min(longest, 70) + 1))])
        )
        scale = float(np.float32(rng.uniform(1, 2) * 2.0 ** rng.choice([0, -3, int(rng.integers(-120, 120))])))
        centre = rng.choice([0, 1, 100, 1e5]) * rng.normal()
        with np.errstate(over="ignore"):
            scores = ((centre + rng.choice([0.01, 1, 4, 20]) * rng.normal(size=length)) / scale).astype(np.float32)
        kind = rng.integers(12)
        if kind == 0:
            scores = rng.integers(0, 2**32, length, np.uint32).view(np.float32)
        elif kind == 1:
            scores[rng.random(length) < 0.5] = -INF
        elif kind == 2:
            scores[rng.integers(length)] = rng.choice([INF, NAN])
        fmt = SOFTMAX_FORMATS[rng.integers(len(SOFTMAX_FORMATS))]
        exponent = rng.choice([0, fmt.max_exponent, int(rng.integers(fmt.tiny_exponent, fmt.max_exponent))])
        groups.append(SoftmaxRows(scores[None], fmt, scale, int(exponent)))
    return groups


def check_softmax(
    run: Run, what: str, unit: Simulation, groups: Sequence[SoftmaxRows], wanted: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """The RTL's codes, after comparing them with `wanted` or the golden model's."""
    if not wanted:
        run.observe(groups)
    results = run_softmax(unit, groups)
    wanted = wanted or [model.softmax(each.scores, each.fmt, each.scale, each.out_exponent) for each in groups]
    for n, (group, codes, expected) in enumerate(zip(groups, results, wanted, strict=True)):

        def operands(index: Index, group: SoftmaxRows = group) -> str:
            settings = f"{group.fmt.name}, scale {group.scale!r}, out_scale 2^{group.out_exponent}"
            return f"{settings}\nscores {show(group.scores[index[0]], FP32)}"

        run.compare(what, codes, expected, group.fmt, operands, unit, lambda index, n=n: unit.cycle_of((n, *index)))
    return results


def check_refusals(run: Run, unit: Simulation, longest: int) -> None:
    """A row that is too long, or has a setting out of range, is all NaN, and the next row is untouched."""
    row = np.array([[1, 2, 3]], np.float32)
    too_long = [SoftmaxRows(np.zeros((1, length), np.float32), E4M3) for length in (longest + 1, 2 * longest + 9)]
    bad = [*too_long, SoftmaxRows(row, FP16, 0.0), SoftmaxRows(row, E4M3, out_exponent=9), SoftmaxRows(row, BF16)]
    groups = [each for rows in bad for each in (rows, SoftmaxRows(row, E4M3))]
    check_softmax(run, "a refused row and the next", unit, groups, [codes_or_nan(each, longest) for each in groups])


def codes_or_nan(rows: SoftmaxRows, longest: int) -> np.ndarray:
    """What the unit gives, also for rows that it must refuse."""
    fmt = rows.fmt
    is_in_range = (
        2.0**FP32.min_exponent <= rows.scale < INF and fmt.tiny_exponent <= rows.out_exponent <= fmt.max_exponent
    )
    if fmt in SOFTMAX_FORMATS and is_in_range and rows.scores.shape[1] <= longest:
        return model.softmax(rows.scores, fmt, rows.scale, rows.out_exponent)
    return np.full(rows.scores.shape, fmt.magnitude_mask, fmt.code_dtype)


def check_rate(run: Run, config: SoftmaxConfig, rows: int, length: int) -> None:
    """Rows of one length follow each other without a gap. A row passes the unit three times."""
    unit, transfers = run.at_full_rate(config), length // config.lanes
    scale = float(np.float32(run.rng.uniform(0.5, 4)))
    scores = run.rng.normal(size=(rows, length)).astype(np.float32)
    check_softmax(run, "at full rate", unit, [SoftmaxRows(scores, FP16, scale, FP16.max_exponent)])
    run.check_cycles(f"rows of {length}", unit.cycles, unit.design.latency + (rows + 2) * transfers - 2)


def run(run: Run) -> None:
    config = SoftmaxConfig(lanes=1, max_row=40) if run.is_slow else SoftmaxConfig()
    if run.is_slow:
        check_rate(run, config, 3, 32)
    else:
        quick, settings = run.at_full_rate(config), setting_rows()
        check_softmax(run, "directed", quick, one_bit_rows(config.lanes, config.max_row))
        check_softmax(run, "settings", quick, settings, [codes_or_nan(each, config.max_row) for each in settings])
        for length in (config.lanes, 32, config.max_row):
            check_rate(run, config, 20_000 // length, length)
        check_softmax(run, "edges", quick, [*edge_rows(run.rng), *random_rows(run.rng, 1400, config.max_row)])
    longest = run.rng.normal(size=(3, config.max_row)).astype(np.float32)
    groups = [
        *directed_rows(),
        *flat_rows(run.rng, config.max_row),
        SoftmaxRows(longest, E4M3, out_exponent=8),
        SoftmaxRows(np.zeros_like(longest[:1]), FP16),  # The largest sum.
        *random_rows(run.rng, 80 if run.is_slow else 600, config.max_row),
    ]
    unit = run.simulation(config, language="2012")
    check_softmax(run, "softmax", unit, groups)
    check_refusals(run, unit, config.max_row)
