"""Directed requests for the vector unit, in which one bit decides the result. Each case visits every lane."""

from typing import Any

import numpy as np

from bwgmma.model.formats import BF16, FP32
from bwgmma.model.vector_constants import BIN_BITS, GUARD_BITS, Function, Reduction
from bwgmma.tb.benches.bit_patterns import grid, in_every_lane, one_bit_apart, special_codes, walking_one
from bwgmma.tb.benches.convert_edges import ties
from bwgmma.tb.benches.vector_cases import FRACTIONS, Elements, number
from bwgmma.tb.sim.operations.vector import Times, vector_requests

STEP = 2.0**-FP32.frac_bits  # Of a number between 1 and 2.
ROW_TRANSFERS = 2


def directed_requests(lanes: int) -> np.ndarray:
    requests = [_in_every_lane(lanes, fields) for kind in (_sums, _products, _others) for fields in kind()]
    terms = ROW_TRANSFERS * lanes + 1
    for reduction in list(Reduction)[1:]:
        rows = [_specials(terms), _row_ties(terms) if reduction is Reduction.SUM else _close_rivals(terms)]
        requests.append(_as_rows(np.concatenate(rows), reduction))
    return np.concatenate(requests)


def _in_every_lane(lanes: int, fields: dict[str, Any]) -> np.ndarray:
    order = in_every_lane(len(fields["x"]), lanes)
    spread = {name: value[order] if isinstance(value, np.ndarray) else value for name, value in fields.items()}
    return vector_requests(spread.pop("x"), **spread)


def _sums() -> Elements:
    """The smaller term has three ones: its leading one, half a step of the sum, and one more at any place below."""
    # The sums stay in their binade, carry into the next, and borrow from it.
    for x, sign, half in ((1, 1, STEP / 2), (1.5 + STEP, -1, STEP / 2), (2 - 2 * STEP, 1, STEP), (1, -1, STEP / 4)):
        leading, bit = grid(half * walking_one(FP32.frac_bits), half / walking_one(FP32.frac_bits + 1))
        y = leading + half * (leading > half) + bit * (bit < half)
        y = sign * y[y.astype(np.float32) == y]
        yield {"x": np.full(len(y), x), "addend": y, "adds": 1}


def _products() -> Elements:
    """An odd significand has an inverse, so its partner can be solved for to give the product any low bits."""
    modulus = 4 * FRACTIONS
    odd = np.linspace(FRACTIONS, 2 * FRACTIONS - 1, 40, dtype=np.int64) | 1
    inverse = np.array([pow(each, -1, modulus) for each in odd.tolist()])
    # The half lies one place higher in a product above 2.
    which, half, bit = grid(np.arange(len(odd)), [FRACTIONS // 2, FRACTIONS], walking_one(FP32.frac_bits + 1))
    partner = (half | bit) * inverse[which] % modulus
    fits = partner // FRACTIONS == 1
    x, factor = (number(0, FP32.bias, each[fits] % FRACTIONS) for each in (odd[which], partner))
    yield {"x": x, "factor": factor, "times": Times.FACTOR}


def _others() -> Elements:
    specials = special_codes(FP32).view(np.float32)
    with np.errstate(over="ignore"):
        yield {"x": np.concatenate([specials, ties(BF16).astype(np.float32)]), "narrows": 1}
    for function in list(Function)[1:]:
        yield {"x": specials, "function": function}
    x, y = grid(specials, np.array([-0.0, 1, -np.inf], np.float32))
    for first, second in ((x, y), (y, x)):
        yield {"x": first, "factor": second, "times": Times.FACTOR}
        yield {"x": first, "addend": second, "adds": 1}


def _as_rows(rows: np.ndarray, reduction: Reduction) -> np.ndarray:
    """The last term is the row's start."""
    return vector_requests(
        rows[:, :-1].reshape(ROW_TRANSFERS * len(rows), -1),
        addend=np.repeat(rows[:, -1:], ROW_TRANSFERS, axis=0),
        adds=1,
        last=np.arange(ROW_TRANSFERS * len(rows)) % ROW_TRANSFERS == ROW_TRANSFERS - 1,
        reduction=reduction,
    )


def _in_each_place(first: np.ndarray, others: np.ndarray | float, terms: int) -> np.ndarray:
    """Rows that start with these terms, turned through every place."""
    rows = np.full((len(first), terms), others, np.float32)
    rows[:, : first.shape[1]] = first
    return np.concatenate([np.roll(rows, place, axis=1) for place in range(terms)])


def _specials(terms: int) -> np.ndarray:
    codes = special_codes(FP32)
    is_positive_or_infinite = (codes < FP32.sign_mask) | np.isinf(codes.view(np.float32))
    return _in_each_place(codes[is_positive_or_infinite, None].view(np.float32), -0.0, terms)


def _row_ties(terms: int) -> np.ndarray:
    """A power of two at each end of its bin, half its step, and one bit as far down as the sum keeps."""
    top, depth = grid([1, BIN_BITS], np.arange(1, BIN_BITS + GUARD_BITS))
    large = np.ldexp(1.0, top)
    return _in_each_place(np.column_stack([large, large * STEP / 2, np.ldexp(large * STEP / 2, -depth)]), 0, terms)


def _close_rivals(terms: int) -> np.ndarray:
    larger, smaller = one_bit_apart()
    return _in_each_place(larger[:, None], smaller[:, None], terms)
