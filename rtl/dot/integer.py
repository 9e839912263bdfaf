"""32 products of bytes, added to an INT32."""

from amaranth.hdl import Cat, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import INT32
from bwgmma.rtl import logic
from bwgmma.rtl.adder import SplitSum, split_product
from bwgmma.rtl.dot.datapath import Datapath
from bwgmma.rtl.formats import per_format
from bwgmma.rtl.logic import named
from bwgmma.rtl.pipeline import Pipeline

PRODUCT_BITS = 16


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
        m = pipe.m
        c, saturate = pipe.hold("integer_c", request.c), pipe.hold("saturate", request.saturate)
        negative = pipe.hold("integer_negative", a.signs ^ b.signs)
        pairs = zip(a.magnitudes, b.magnitudes, strict=True)
        products = [split_product(pipe, f"i{k}", x, y, block=4) for k, (x, y) in enumerate(pairs)]
        pipe.cut()

        width = INT32.bits + 1
        rows = [named(m, f"i{k}_row", logic.invert_if(negative.now[k], each.join())) for k, each in enumerate(products)]
        rows = logic.carry_save(m, "integer_early", rows, down_to=7, width=width)
        partial = [pipe.hold(f"integer_partial{n}", row) for n, row in enumerate(rows)]
        negatives = pipe.hold("integer_negatives", logic.count_ones(m, "integer_count", list(negative.now)))
        pipe.cut()

        # Each negative row is a ones' complement without its sign bit.
        sign_bits = (-logic.resized(negatives.now, width))[: width - PRODUCT_BITS]
        correction = Cat(logic.resized(negatives.now, PRODUCT_BITS), sign_bits)
        rows = [*(row.now for row in partial), correction, Cat(c.now, c.now[-1])]
        rows = logic.carry_save(m, "integer_late", rows, down_to=2, width=width)
        blocks = SplitSum(pipe, "integer_total", rows[0], rows[1], width=width, block=4)
        pipe.cut()

        total = pipe.hold("integer_total", blocks.join())
        pipe.cut()

        limit = Mux(total.now[-1], INT32.sign_mask, INT32.magnitude_mask)
        d = pipe.hold("integer_d", Mux(saturate.now & (total.now[-1] != total.now[-2]), limit, total.now[:-1]))
        pipe.cut()
        return d.now
