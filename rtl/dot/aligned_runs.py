"""The rule `fp4`: four scaled runs and C are the terms of the aligned rule, in nine stages."""

from amaranth.hdl import Cat, Const, Mux, Value
from amaranth.lib import data

from bwgmma.model.formats import SCALE_BIAS, SCALE_BITS
from bwgmma.model.profiles import ScaleFormat
from bwgmma.rtl.dot import runs
from bwgmma.rtl.dot.aligned import EXPONENT, AlignedDatapath, Sideband, Terms
from bwgmma.rtl.dot.datapath import ADDEND
from bwgmma.rtl.lib import formats
from bwgmma.rtl.lib.pipeline import Held, Pipeline


class AlignedRunsDatapath(AlignedDatapath):
    """A term's exponent is that of its scales alone, so the search for the largest runs beside the runs' sums."""

    term_integer_bits = runs.INTEGER_BITS
    integer_bits = 14  # The sum needs 13. With one more, the top bit is a normal FP32 number's even at the floor.
    adder_block_bits = 4

    @property
    def _exponent_bits(self) -> int:
        return SCALE_BITS + 1

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        terms, side, compressed, significands = self._unpack_runs(pipe, a, b, request)
        pipe.cut()
        sums = runs.add(pipe, compressed)
        search = self._find_largest(pipe, terms, side)  # It takes stages 2 and 3.
        signs, magnitudes = runs.take_magnitudes(pipe, sums)
        terms = terms._replace(negative=pipe.hold("runs_negative", signs))
        pipe.cut()
        alignment = self._choose_alignment(pipe, terms, search)
        started = runs.multiply(pipe, magnitudes, significands)
        pipe.cut()
        products = [pipe.hold(f"run{n}_bits", runs.finish(each)) for n, each in enumerate(started)]
        return self._add_terms(pipe, terms, alignment._replace(products=products), side)

    def _unpack_runs(
        self, pipe: Pipeline, a: data.View, b: data.View, request: data.View
    ) -> tuple[Terms, Sideband, list[runs.Compressed], list[Held]]:
        """Stage 1. A run has no say in the alignment if a scale or each product is zero, but does if they cancel.

        It then gets the exponent 0, as two smallest scales do: both are far below the floor.
        """
        m, operands, c = pipe.m, self.operands, ADDEND(request.c)
        flags, is_e4m3 = operands.flags(m, a, b, c), request.scale_format == ScaleFormat.E4M3
        nan, exponents, compressed, significands = flags.nan, [], [], []
        for n, (pairs, negative) in enumerate(runs.runs_of(operands.lanes(a), operands.lanes(b), flags.negative)):
            x, y = (runs.either_scale(m, f"{port}{n}", request[port], n, is_e4m3) for port in ("a_scale", "b_scale"))
            nan |= x.nan | y.nan
            has_product = Cat(p.sig.any() & q.sig.any() for p, q in pairs).any()
            counts = has_product & x.significand.any() & y.significand.any()
            exponents.append(pipe.hold(f"run{n}_exp", Mux(counts, x.exponent + y.exponent, 0)))
            significands.append(pipe.hold(f"run{n}_scale", x.significand * y.significand))
            compressed.append(runs.compress(pipe, f"run{n}", pairs, negative))
        terms = Terms(
            factors=[],
            exponents=exponents,
            base=pipe.hold("base", Const(-2 * SCALE_BIAS, EXPONENT)),
            negative=pipe.hold("negative", flags.negative),
            c_bits=pipe.hold("c_bits", formats.significand(c)),
            c_field=pipe.hold("c_field", formats.nominal_exponent(c)),
        )
        side = {"code": Const(0), "half": Const(0), "nan": nan, "infinite": c.exp.all(), "sign": c.sign}
        return terms, Sideband(*(pipe.hold(*each) for each in side.items())), compressed, significands
