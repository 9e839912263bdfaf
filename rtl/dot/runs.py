"""FP4 with a scale for each 16 elements: a *run* of products is summed exactly, and multiplied by its two scales.

That takes a little over four stages. Each is a function, so that a datapath can do its own work beside them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.formats import E2M1, E4M3, SCALE_BIAS, SCALE_BITS
from bwgmma.model.profiles import Runs
from bwgmma.rtl.lib import formats, logic
from bwgmma.rtl.lib.adder import DspProduct, SplitSum, split_product
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Held, Pipeline

# In quarters, a product is at most 144, and a run's sum 2,304. Two scales' significands multiply to less than 3.52.
PRODUCT_BITS, SUM_BITS = 8, 12
INTEGER_BITS, FRACTION_BITS = 11, 2 * (E2M1.frac_bits + E4M3.frac_bits)  # Of a scaled sum, without the exponents.
ROWS_AT_CUT = 4

Pairs = Sequence[tuple[data.View, data.View]]


class Scale(NamedTuple):
    significand: Value
    exponent: Value  # Nominal and biased.
    nan: Value


class Compressed(NamedTuple):
    rows: list[Held]
    negatives: Held


def e4m3_scale(port: Value, run: int) -> Scale:
    number = formats.element(port, E4M3, run)
    return Scale(formats.significand(number), formats.nominal_exponent(number), formats.is_nan(number, E4M3))


def either_scale(m: Module, name: str, port: Value, run: int, is_e4m3: Value) -> Scale:
    """With E8M0's bias."""
    code, e4m3 = port.word_select(run, SCALE_BITS), e4m3_scale(port, run)
    exponent = (e4m3.exponent + (SCALE_BIAS - E4M3.bias))[:SCALE_BITS]
    return Scale(
        named(m, f"{name}_significand", Mux(is_e4m3, e4m3.significand, 1 << E4M3.frac_bits)),
        named(m, f"{name}_exponent", Mux(is_e4m3, exponent, code)),
        Mux(is_e4m3, e4m3.nan, code.all()),
    )


def runs_of(a: Sequence[data.View], b: Sequence[data.View], negative: Value) -> list[tuple[Pairs, Value]]:
    """The operands of each run, and its products' signs."""
    pairs = list(zip(a, b, strict=True))
    return [(pairs[k : k + Runs.run], negative[k : k + Runs.run]) for k in range(0, len(pairs), Runs.run)]


def compress(pipe: Pipeline, name: str, pairs: Pairs, negative: Value) -> Compressed:
    """Stage 1. The products are small integers. Negative ones are inverted and counted, and 16 rows become 4."""
    m, rows = pipe.m, []
    for k, (x, y) in enumerate(pairs):
        # Exponent fields count from 1.
        product = named(m, f"{name}_p{k}", (x.sig * y.sig << x.exp + y.exp)[2 : 2 + PRODUCT_BITS])
        rows.append(named(m, f"{name}_row{k}", logic.invert_if(negative[k], product)))
    rows = logic.carry_save(m, f"{name}_early", rows, down_to=ROWS_AT_CUT, width=SUM_BITS + 1)
    negatives = pipe.hold(f"{name}_negatives", logic.count_ones(m, f"{name}_count", list(negative)))
    return Compressed([pipe.hold(f"{name}_partial{n}", row) for n, row in enumerate(rows)], negatives)


def add(pipe: Pipeline, runs: Sequence[Compressed]) -> list[SplitSum]:
    """Stage 2 adds what the negative rows lack at both ends, and takes away 1 for the next stage."""
    sums, width = [], SUM_BITS + 1
    for n, (rows, negatives) in enumerate(runs):
        corrections = negatives.now, ~Cat(Const(0, PRODUCT_BITS), negatives.now)
        x, y = logic.carry_save(
            pipe.m, f"run{n}_late", [*(row.now for row in rows), *corrections], down_to=2, width=width
        )
        sums.append(SplitSum(pipe, f"run{n}_sum", x, y, width=width, block=3))
    return sums


def take_magnitudes(pipe: Pipeline, sums: Sequence[SplitSum]) -> tuple[Value, list[Held]]:
    """Stage 3 also says which sums are at most 0. Inverted, s - 1 is -s, and with a carry in it is s."""
    signs, magnitudes = [], []
    for n, blocks in enumerate(sums):
        less_one = blocks.join()
        signs.append(less_one[-1])
        magnitudes.append(pipe.hold(f"run{n}_magnitude", Mux(less_one[-1], ~less_one, blocks.join(Const(1, 1)))[:-1]))
    return Cat(signs), magnitudes


def multiply(pipe: Pipeline, magnitudes: Sequence[Held], significands: Sequence[Held]) -> list[SplitSum | DspProduct]:
    """Stage 4 starts each run's one wide product."""
    pairs = enumerate(zip(magnitudes, significands, strict=True))
    return [split_product(pipe, f"run{n}_scaled", x.now, y.now, block=4) for n, (x, y) in pairs]


def finish(product: SplitSum | DspProduct) -> Value:
    """The start of stage 5."""
    return product.join()[: INTEGER_BITS + FRACTION_BITS]
