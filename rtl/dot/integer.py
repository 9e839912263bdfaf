"""32 products of bytes, added to an INT32."""

from amaranth.hdl import Cat, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import INT32
from bwgmma.rtl.dot.datapath import Datapath
from bwgmma.rtl.lib import logic
from bwgmma.rtl.lib.adder import DspProduct, SplitSum, split_product
from bwgmma.rtl.lib.formats import per_format
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Held, Pipeline

PRODUCT_BITS = 16
SUM_BITS = INT32.bits + 1  # The products add less than 2^21 to C, so one more bit shows an overflow.


class IntegerDatapath(Datapath):
    """Signs and magnitudes let one multiplier serve signed and unsigned bytes."""

    cuts = 5
    layout = data.StructLayout({"magnitudes": data.ArrayLayout(8, TILE_K), "signs": TILE_K})

    def decode(self, m: Module, name: str, packed: Value, code: Value) -> data.View:
        is_signed = named(m, f"{name}_signed", per_format(code, self.formats, lambda fmt: int(fmt.signed)))
        codes = [packed[8 * k : 8 * k + 8] for k in range(TILE_K)]
        signs = named(m, f"{name}_signs", Cat(byte[-1] & is_signed for byte in codes))
        magnitudes = Cat(Mux(sign, (-byte)[:8], byte) for sign, byte in zip(signs, codes, strict=True))
        return self.layout(named(m, name, Cat(magnitudes, signs)))

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        c, saturate = pipe.hold("integer_c", request.c), pipe.hold("saturate", request.saturate)
        products, negative = _multiply(pipe, a, b)
        pipe.cut()
        rows, negatives = _compress(pipe, products, negative)
        pipe.cut()
        blocks = _add_c(pipe, rows, negatives, c)
        pipe.cut()
        total = pipe.hold("integer_total", blocks.join())
        pipe.cut()
        d = _saturate(pipe, total, saturate)
        pipe.cut()
        return d.now


def _multiply(pipe: Pipeline, a: data.View, b: data.View) -> tuple[list[SplitSum | DspProduct], Held]:
    """Stage 1 starts the products. A magnitude is at most 255, so each fits 16 bits."""
    negative = pipe.hold("integer_negative", a.signs ^ b.signs)
    pairs = zip(a.magnitudes, b.magnitudes, strict=True)
    return [split_product(pipe, f"i{k}", x, y, block=4) for k, (x, y) in enumerate(pairs)], negative


def _compress(pipe: Pipeline, products: list[SplitSum | DspProduct], negative: Held) -> tuple[list[Held], Held]:
    """Stage 2 finishes them, inverts and counts the negative ones, and makes 7 rows of the 32."""
    m = pipe.m
    rows = [named(m, f"i{k}_row", logic.invert_if(negative.now[k], each.join())) for k, each in enumerate(products)]
    rows = logic.carry_save(m, "integer_early", rows, down_to=7, width=SUM_BITS)
    partial = [pipe.hold(f"integer_partial{n}", row) for n, row in enumerate(rows)]
    return partial, pipe.hold("integer_negatives", logic.count_ones(m, "integer_count", list(negative.now)))


def _add_c(pipe: Pipeline, partial: list[Held], negatives: Held, c: Held) -> SplitSum:
    """Stage 3 adds C and what the negative rows lack: each is a ones' complement without its sign bit.

    Stage 4 only lets the carries cross the adder's blocks.
    """
    sign_bits = (-logic.resized(negatives.now, SUM_BITS))[: SUM_BITS - PRODUCT_BITS]
    correction = Cat(logic.resized(negatives.now, PRODUCT_BITS), sign_bits)
    rows = [*(row.now for row in partial), correction, Cat(c.now, c.now[-1])]
    rows = logic.carry_save(pipe.m, "integer_late", rows, down_to=2, width=SUM_BITS)
    return SplitSum(pipe, "integer_total", rows[0], rows[1], width=SUM_BITS, block=4)


def _saturate(pipe: Pipeline, total: Held, saturate: Held) -> Held:
    """Stage 5. The sum has left INT32's range if its two top bits differ."""
    limit = Mux(total.now[-1], INT32.sign_mask, INT32.magnitude_mask)
    return pipe.hold("integer_d", Mux(saturate.now & (total.now[-1] != total.now[-2]), limit, total.now[:-1]))
