"""Rows in which one of softmax's products, or its sum, lies right beside the point where it is cut.

Only there can the lowest bits of the arithmetic change a result; random rows show them once in a million.
"""

import numpy as np

from bwgmma.model import softmax as model
from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP16, FP32
from bwgmma.tb.sim.operations import SoftmaxRows

LENGTH = 32
ONE = 1 << const.CURVE_OUT_BITS
RATE_CUT = FP32.frac_bits + const.LOG2E_BITS - const.RATE_BITS
POWER_CUT = const.GAP_BITS + const.RATE_BITS - const.CURVE_IN_BITS
PRODUCT_CUT = 2 * const.CURVE_OUT_BITS - const.PRODUCT_BITS
# Weights too small to move a row's reciprocal, with nearly every mantissa among them.
FAINT_GAPS = 17 + np.arange(1 << const.CURVE_IN_BITS) / 2**const.CURVE_IN_BITS


def edge_rows(rng: np.random.Generator) -> list[SoftmaxRows]:
    return [
        *rate_edges(rng, 1000),
        *power_edges(rng, 1000),
        sum_edges(rng, 2000),
        product_edges(rng, 40_000),
        *sticky_edges(rng, 30),
    ]


def rate_edges(rng: np.random.Generator, count: int) -> list[SoftmaxRows]:
    """The scales nearest to an edge. Each gets rows that would change if its rate fell on the other side."""
    significands, period = np.arange(1 << FP32.frac_bits, 2 << FP32.frac_bits), 1 << RATE_CUT
    distances = (significands * const.LOG2E + period // 2) % period - period // 2
    rows = []
    for n in np.argpartition(np.abs(distances), count // 4)[: count // 4]:
        gaps, own = rng.uniform(4, 10, (64, LENGTH - 1)), int(significands[n])
        here, across = (
            model.softmax(each.scores, each.fmt, each.scale, each.out_exponent)
            for each in (_rows(gaps, own), _rows(gaps, own - 1 if distances[n] >= 0 else own + 1))
        )
        rows.append(_rows(gaps[np.argsort((here == across).all(axis=1), kind="stable")[:4]], own))
    return rows


def power_edges(rng: np.random.Generator, count: int) -> list[SoftmaxRows]:
    rows = []
    while len(rows) < count:
        significand = int(rng.integers(1 << FP32.frac_bits, 3 << FP32.frac_bits - 1))
        if (rate := significand * const.LOG2E >> RATE_CUT) % 2:
            gaps = _misses(rng, 12, 4 * LENGTH - 1) * pow(rate, -1, 1 << POWER_CUT) % (1 << POWER_CUT)
            rows.append(_rows(gaps / 2**const.GAP_BITS, significand))
    return rows


def sum_edges(rng: np.random.Generator, count: int) -> SoftmaxRows:
    """Two weights of each row fill its sum up to a step of the reciprocal's input."""
    fillers = (24 - np.arange(16 << 14) / 2**14).astype(np.float32)
    terms = _terms(fillers)
    gaps = rng.uniform(0, 20, (count, LENGTH - 3)).astype(np.float32)
    total = (1 << const.SUM_BITS) + _terms(gaps).sum(axis=1)
    step = np.int64(1) << np.frexp(total)[1] - 1 - const.CURVE_IN_BITS
    lacking = 2 * step - total % step + _misses(rng, 10, count)
    for _ in range(2):
        chosen = np.maximum(np.searchsorted(terms, lacking, side="right") - 1, 0)
        gaps, lacking = np.column_stack([gaps, fillers[chosen]]), lacking - terms[chosen]
    return _rows(rng.permuted(gaps, axis=1))


def product_edges(rng: np.random.Generator, tries: int) -> SoftmaxRows:
    """A second score sets the reciprocal, and a faint third is solved for. About one try in five gives a row."""
    gap_of = np.full(ONE + 1, np.nan)
    gap_of[_weights(FAINT_GAPS)[0]] = FAINT_GAPS
    seconds = rng.uniform(0, 3, tries).astype(np.float32)
    seconds = seconds[_inverses(seconds) % 2 == 1]
    inverses, shape = _inverses(seconds)[:, None], (len(seconds), 128)
    step = ONE**2 >> FP16.frac_bits + rng.integers(1, 3, shape)
    # Above an even code, a cut product rounds up only once it is past the tie.
    turning = step // 2 + (rng.integers(0, 2, shape) << PRODUCT_CUT)
    undo = np.array([[pow(int(each), -1, ONE**2 >> FP16.frac_bits)] for each in inverses[:, 0]])
    thirds = gap_of[np.minimum((turning + _misses(rng, 14, shape)) * undo % step, ONE) % ONE]
    row, column = np.nonzero(~np.isnan(thirds))
    return _rows(np.column_stack([seconds[row], thirds[row, column]]))


def sticky_edges(rng: np.random.Generator, count: int) -> list[SoftmaxRows]:
    """Products with three ones at most, at each depth of the subnormals: a lone bit decides a tie."""
    mantissas, rows = _weights(FAINT_GAPS)[0], []
    seconds = rng.uniform(0, 3, count).astype(np.float32)
    for second, inverse in zip(seconds, _inverses(seconds), strict=True):
        gaps = FAINT_GAPS[np.bitwise_count(mantissas * inverse >> PRODUCT_CUT) <= 3]
        rows.append([second, *rng.choice(gaps, LENGTH - 2, replace=len(gaps) < LENGTH)])
    return [_rows(np.array(rows), out_exponent=exponent) for exponent in range(FP16.max_exponent + 1)]


def _rows(
    gaps: np.ndarray, significand: int = 1 << FP32.frac_bits, out_exponent: int = FP16.max_exponent
) -> SoftmaxRows:
    """Under a maximum of 0; by default in the format and scale that show the most bits."""
    scores = np.pad(-np.atleast_2d(gaps), ((0, 0), (1, 0))).astype(np.float32)
    return SoftmaxRows(scores, FP16, significand / 2**FP32.frac_bits, out_exponent)


def _misses(rng: np.random.Generator, most_bits: int, shape: int | tuple[int, ...]) -> np.ndarray:
    """Distances from an edge, on either side, with every order of size as likely."""
    reach = 1 << rng.integers(0, most_bits + 1, shape)
    return rng.integers(-reach, reach)


def _weights(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mantissas, right_shift = model.exponential(-gaps.astype(np.float64), np.zeros(1), 1.0)
    return (mantissas * ONE).astype(np.int64), right_shift


def _terms(gaps: np.ndarray) -> np.ndarray:
    """What each score adds to the sum."""
    mantissas, right_shift = _weights(gaps)
    return mantissas << const.SUM_BITS - const.CURVE_OUT_BITS >> right_shift


def _inverses(seconds: np.ndarray) -> np.ndarray:
    """The reciprocal's mantissa, for rows of the maximum and one more score."""
    return (model.reciprocal(1 + _terms(seconds) / 2**const.SUM_BITS)[0] * ONE).astype(np.int64)
