"""Rows in which one of softmax's products, or its sum, lies right beside the point where it is cut.

Only there can the lowest bits of the arithmetic change a result; random rows show them once in a million.
"""

import functools

import numpy as np

from bwgmma.model import softmax as model
from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP16, FP32, SOFTMAX_FORMATS
from bwgmma.model.matrices import pad
from bwgmma.tb.benches.bit_patterns import walking_one
from bwgmma.tb.sim.operations import SoftmaxRows

LENGTH = 32
ONE = 1 << const.CURVE_OUT_BITS
RATE_CUT = FP32.frac_bits + const.LOG2E_BITS - const.RATE_BITS
POWER_CUT = const.GAP_BITS + const.RATE_BITS - const.CURVE_IN_BITS
PRODUCT_CUT = 2 * const.CURVE_OUT_BITS - const.PRODUCT_BITS
# Weights too small to move a row's reciprocal, with nearly every mantissa among them.
FAINT_GAPS = 17 + np.arange(1 << const.CURVE_IN_BITS) / 2**const.CURVE_IN_BITS


def edge_rows(rng: np.random.Generator, count: int = 1000) -> list[SoftmaxRows]:
    """About `count` rows for each product before the exponential, and more for the sum and the last product."""
    return [
        *rate_edges(rng, count),
        *power_edges(rng, count),
        sum_edges(rng, 2 * count),
        product_edges(rng, 40 * count),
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


def tie_rows(lanes: int) -> list[SoftmaxRows]:
    """A probability on a tie, or one bit beside it: in each format, at each depth of the subnormals, in every lane.

    A row has three scores. The last one's weight is solved for, and the second steers the row's reciprocal.
    """
    groups, leading = [], 1 << const.PRODUCT_BITS - 1
    for fmt in SOFTMAX_FORMATS:
        for depth in range(fmt.frac_bits + 2):
            half = leading >> fmt.frac_bits + 1 - depth
            bits = np.append(0, walking_one(half.bit_length() - 1))
            products = np.concatenate([(leading | half) + bits, (leading | 3 * half) - bits])
            # The weight is halved twice, and the product lies between 1/2 and 1.
            out_exponent = fmt.min_exponent - depth + 3
            groups.append(SoftmaxRows(_from_each_lane(_scores_with_products(products), lanes), fmt, 1.0, out_exponent))
    return groups


def _scores_with_products(products: np.ndarray) -> np.ndarray:
    """A row for each that some last weight times some reciprocal gives."""
    gap_of, fillers, filler_terms = _tables()
    totals = (np.linspace(1.3, 1.95, 61) * 2**const.SUM_BITS).astype(np.int64)
    totals |= (1 << const.SUM_BITS - const.CURVE_IN_BITS) - 1  # The top of a step of the reciprocal's input.
    mantissas = -(-(products[:, None] << PRODUCT_CUT) // _inverse_of(totals))
    lasts = gap_of[np.minimum(mantissas, ONE + 1)]
    lacking = totals - (1 << const.SUM_BITS) - _terms(lasts)
    seconds = fillers[np.searchsorted(filler_terms, lacking, side="right") - 1]
    inverses = _inverse_of((1 << const.SUM_BITS) + _terms(seconds) + _terms(lasts))
    hits = _weights(lasts)[0] * inverses >> PRODUCT_CUT == products[:, None]
    [rows], best = np.nonzero(hits.any(axis=1)), hits.argmax(axis=1)
    return _rows(np.column_stack([seconds[rows, best[rows]], lasts[rows, best[rows]]])).scores


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gap that gives each mantissa halved twice, or else Inf. And gaps with their terms of the sum, rising."""
    gaps = np.arange(3 << const.GAP_BITS, 0, -1) / 2**const.GAP_BITS
    mantissas, right_shift = _weights(gaps)
    gap_of = np.full(ONE + 2, np.inf)
    gap_of[mantissas[right_shift == 2]] = gaps[right_shift == 2]
    return gap_of, gaps, _terms(gaps)


def _from_each_lane(scores: np.ndarray, lanes: int) -> np.ndarray:
    """Each row filled up with -Inf to whole transfers, once for each lane in which it can start."""
    padded = pad(scores, lanes, fill=-np.inf)
    return np.concatenate([np.roll(padded, lane, axis=1) for lane in range(lanes)])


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
    return _inverse_of((1 << const.SUM_BITS) + _terms(seconds))


def _inverse_of(totals: np.ndarray) -> np.ndarray:
    return (model.reciprocal(totals / 2**const.SUM_BITS)[0] * ONE).astype(np.int64)
