"""Wide additions and multiplications, spread over a register cut.

Area-driven synthesis turns a wide one-cycle adder into a ripple chain, whatever its structure. A register
in the middle keeps both halves short. An FPGA has carry chains and multipliers that do better.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from amaranth.hdl import Cat, Const, Module, Mux, Value

from bwgmma.rtl.lib.logic import carry_save, count_ones, named
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.lib.style import Style, present_style

DSP_BITS = 18  # The narrower port of a DSP block, in the families that we know.
INCREMENT_BLOCK_BITS = 11


class SplitSum:
    """`x + y` modulo 2^width. Blocks are added in the stage that makes it, and joined in a later one."""

    def __init__(self, pipe: Pipeline, name: str, x: Value, y: Value, *, width: int, block: int) -> None:
        self._m, self._name, self._width = pipe.m, name, width
        self._blocks = []
        block = width if pipe.style is Style.FPGA else block
        for n, low in enumerate(range(0, min(width, max(len(x), len(y))), block)):
            left, right = x[low : low + block], y[low : low + block]
            total = pipe.hold(f"{name}_block{n}", left + right)
            # A block that would pass a carry on says so now, so that the later stage has two gates for each block.
            self._blocks.append((total, pipe.hold(f"{name}_passes{n}", (left ^ right).all())))

    @staticmethod
    def join_stages() -> int:
        """What a join needs if it is too wide to share a stage. A carry chain leaves nothing to join."""
        return int(present_style() is Style.ASIC)

    def join(self, carry_in: Value | None = None) -> Value:
        """The sum, with a carry into its lowest bit."""
        parts = []
        carry: Value = Const(0, 1) if carry_in is None else carry_in
        for n, (total, passes) in enumerate(self._blocks):
            parts.append((total.now[:-1] + carry)[:-1])
            carry = named(self._m, f"{self._name}_carry{n}", total.now[-1] | (passes.now & carry))
        return named(self._m, self._name, Cat(*parts, carry)[: self._width])


def split_increment(pipe: Pipeline, name: str, x: Value) -> SplitSum:
    """`x` plus a bit that is known a stage later, as in rounding."""
    return SplitSum(pipe, name, x, Const(0, 0), width=len(x), block=INCREMENT_BLOCK_BITS)


class SplitCount:
    """How many bits are set, to be joined after an optional cut. Where that is made, it starts in four parts."""

    def __init__(self, pipe: Pipeline, name: str, bits: Sequence[Value]) -> None:
        self._width, size = len(bits).bit_length(), len(bits) // (4 if pipe.style is Style.FPGA else 1)
        self._parts = [
            pipe.hold(f"count{k}", count_ones(pipe.m, f"{name}{k}_count", bits[k : k + size]))
            for k in range(0, len(bits), size)
        ]

    def join(self) -> Value:
        return reduce(add, (part.now for part in self._parts))[: self._width]


class DspProduct:
    """`x * y` as products that each fit a DSP block, with a register behind it. A later stage adds them."""

    def __init__(self, pipe: Pipeline, name: str, x: Value, y: Value) -> None:
        self._m, self._name, self._width = pipe.m, name, len(x) + len(y)
        self._parts = [
            (pipe.hold(f"{name}_part{i}_{j}", x[i : i + DSP_BITS] * y[j : j + DSP_BITS]), i + j)
            for i in range(0, len(x), DSP_BITS)
            for j in range(0, len(y), DSP_BITS)
        ]

    def join(self) -> Value:
        total = reduce(add, (part.now.shift_left(place) for part, place in self._parts))
        return named(self._m, self._name, total[: self._width])


def split_product(pipe: Pipeline, name: str, x: Value, y: Value | int, *, block: int = 6) -> SplitSum | DspProduct:
    """`x * y` for unsigned values, to be joined in a later stage."""
    if pipe.style is Style.FPGA:
        return DspProduct(pipe, name, x, Value.cast(y))
    if isinstance(y, int):
        width = len(x) + y.bit_length()
        rows = [x.shift_left(bit) for bit in range(y.bit_length()) if y >> bit & 1]
    else:
        width = len(x) + len(y)
        rows = [named(pipe.m, f"{name}_row{bit}", Mux(y[bit], x, 0).shift_left(bit)) for bit in range(len(y))]
    first, second = carry_save(pipe.m, name, rows, down_to=2, width=width)
    return SplitSum(pipe, name, first, second, width=width, block=block)


def split_multiply_add(pipe: Pipeline, name: str, x: Value, y: Value, addends: Sequence[Value]) -> Callable[[], Value]:
    """`x * y + sum(addends)` for unsigned values, for the next stage to call. The addends are no wider than `x`."""
    if pipe.style is Style.FPGA:
        product, rest = DspProduct(pipe, name, x, y), pipe.hold(f"{name}_addend", reduce(add, addends))
        return lambda: product.join() + rest.now
    width = len(x) + len(y) + 1
    rows = [Mux(bit, x, 0).shift_left(n) for n, bit in enumerate(y)]
    first, second = carry_save(pipe.m, name, [*rows, *addends], down_to=2, width=width)
    return SplitSum(pipe, name, first, second, width=width, block=4).join


def one_cycle_sum(m: Module, name: str, x: Value, y: Value, carry_in: Value) -> Value:
    """`x + y + carry_in` at the width of x, for a loop that has no room for a register."""
    if present_style() is Style.FPGA:
        return named(m, name, (Cat(carry_in, x) + Cat(carry_in, y))[1 : len(x) + 1])

    # A conditional-sum adder. Synthesis turns a prefix tree back into a ripple, but it keeps these multiplexers.
    def both_sums(low: int, high: int) -> list[Value]:
        """Of these bits, without and with a carry into them, each with its carry out."""
        if high - low == 1:
            a, b = x[low], y[low]
            sums = [Cat(a ^ b, a & b), Cat(~(a ^ b), a | b)]
        else:
            lower, upper = both_sums(low, (low + high) // 2), both_sums((low + high) // 2, high)
            sums = [Cat(each[:-1], Mux(each[-1], upper[1], upper[0])) for each in lower]
        return [named(m, f"{name}_{high - 1}_{low}_carry{n}", each) for n, each in enumerate(sums)]

    plain, raised = both_sums(0, len(x))
    return named(m, name, Mux(carry_in, raised, plain)[:-1])
